#include "experiments/results/report/timeline.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "experiments/results/report/chart.h"
#include "experiments/results/report/html.h"
#include "experiments/results/report/page.h"

namespace millrace::experiments::report {
namespace {

constexpr std::size_t kMostSteps = 8;
constexpr std::size_t kReadablePasses = 12;

/// Reads the Trace Event Format, and leaves out tracks on which nothing happened. A damaged
/// timeline from before a resume gives no tracks, so that it cannot cost the rest of the report.
std::vector<Track> tracks_of(std::string_view timeline) try {
  const Json trace = Json::parse(timeline);
  std::map<int, Track> by_thread;
  for (const Json& event : trace.at("traceEvents")) {
    Track& track = by_thread[event.value("tid", 0)];
    const std::string name = event.at("name");
    const Json details = event.value("args", Json::object());
    if (name == "thread_name") {
      track.name = details.at("name");
    } else if (event.value("dur", kUnknown) >= 0) {
      const double start = event.at("ts").get<double>() / 1e6;
      track.spans.push_back({name, start, start + (event.at("dur").get<double>() / 1e6),
                             details.value("batch", kUnknown),
                             details.value("microbatch", kUnknown)});
    }
  }
  std::vector<Track> tracks;
  for (auto& [thread, track] : by_thread) {
    if (!track.spans.empty()) {
      std::ranges::sort(track.spans, {}, &Span::start);
      tracks.push_back(std::move(track));
    }
  }
  return tracks;
} catch (const Json::exception&) {
  return {};
}

struct Entries {
  /// When each batch enters the pipeline.
  std::vector<double> times{};
  std::size_t passes = 0;
};

Entries entries_of(const std::vector<Track>& tracks, const char* pass) {
  Entries entries;
  // Tracks of links may come before the first stage's.
  for (auto track = tracks.begin(); track != tracks.end() && entries.passes == 0; ++track) {
    double latest_batch = -1;
    for (const Span& span : track->spans) {
      entries.passes += span.name == pass ? 1 : 0;
      if (span.name == pass && span.batch > latest_batch) {
        latest_batch = span.batch;
        entries.times.push_back(span.start);
      }
    }
  }
  return entries;
}

Excerpt everything_in(const std::vector<Track>& tracks) {
  double start = tracks.front().spans.front().start;
  double end = start;
  for (const Track& track : tracks) {
    start = std::min(start, track.spans.front().start);
    end = std::max(end, track.spans.back().end);
  }
  return {start, end - start};
}

// In per cent of the width. A thinner span would be invisible, and is left out.
constexpr double kThinnestSpan = 0.03;
constexpr double kWidthOfDigit = 0.85;
// In pixels. A low lane has no room for numbers.
constexpr int kHighLane = 22;
constexpr int kLowLane = 12;

struct Activity {
  const char* style;
  const char* name;
};

Activity activity_of(const Span& span) {
  static const std::map<std::string_view, Activity> kKnown{
      {"forward", {"forward", "forward"}},
      {"infer", {"infer", "inference"}},
      {"backward", {"backward", "backward"}},
      {"backward_input", {"backward", "backward"}},
      {"backward_weights", {"weights", "weight gradients"}},
      {"update", {"update", "update"}}};
  const auto found = kKnown.find(span.name);
  return found != kKnown.end() ? found->second : Activity{"transfer", "transfers and the rest"};
}

std::string title_of(const Span& span, bool has_microbatches) {
  std::string title = span.name;
  if (span.batch >= 0) {
    title += ", batch " + whole(span.batch);
  }
  if (has_microbatches && span.microbatch >= 0 && span.name != "update") {
    title += ", micro-batch " + whole(span.microbatch);
  }
  return title + ": " + duration(span.end - span.start);
}

/// Draws the same length of time from each run, and keeps a legend of what it drew.
class TimelinePainter {
 public:
  explicit TimelinePainter(double seconds) : axis_(time_axis(seconds)) {}

  Html figure(const ShownRun& run, const std::vector<Track>& tracks) {
    const double start = typical_excerpt(tracks).start;
    const bool is_crowded = tracks.size() > 8;
    const Lane shape{.start = start,
                     .height = is_crowded ? kLowLane : kHighLane,
                     .has_microbatches = run.summary.microbatches > 1};
    Html lanes;
    int top = 0;
    for (const Track& track : tracks) {
      // "stage 0 (cpu)": the device is in the title.
      lanes += html(
          "<g transform='translate(0 {})'><text class='track' x='-8' y='{}' dy='4'>{}"
          "<title>{}</title></text>\n{}</g>\n",
          top, shape.height / 2, track.name.substr(0, track.name.find(" (")), track.name,
          spans_of(track, shape));
      top += shape.height + 3;
    }
    const char* const numbering =
        shape.has_microbatches ? "numbered by micro-batch" : "numbered by batch";
    const bool has_links = std::ranges::any_of(
        tracks, [](const Track& track) { return !track.name.starts_with("stage"); });
    return html(
        "<figure class='timeline{}'><figcaption>{} <span "
        "class='numbering'>{}</span></figcaption><div>"
        "<svg role='img' aria-label='Timeline of {}' height='{}'>{}{}</svg></div></figure>\n",
        has_links ? " with-links" : "", legend_key(run), is_crowded ? "" : numbering, run.name,
        top - 3, horizontal_scale(axis_), lanes);
  }

  [[nodiscard]] Html legend() const {
    Html keys;
    for (const char* style : {"forward", "backward", "weights", "update", "infer", "transfer"}) {
      keys += drawn_.contains(style) ? legend_key(style, drawn_.at(style)) : Html();
    }
    return keys;
  }

 private:
  struct Lane {
    double start;
    int height;
    bool has_microbatches;
  };

  Html spans_of(const Track& track, const Lane& lane) {
    Html spans;
    for (const Span& span : track.spans) {
      const double left = std::max(axis_.place(span.start - lane.start), 0.0);
      const double width = std::min(axis_.place(span.end - lane.start), 100.0) - left;
      if (!(width >= kThinnestSpan)) {
        continue;
      }
      const auto [style, name] = activity_of(span);
      drawn_[style] = name;
      spans += html(
          "<rect class='{}{}' x='{:.2f}%' width='{:.2f}%' height='{}'><title>{}</title></rect>",
          style, std::fmod(span.batch, 2) == 1 ? " odd" : "", left, width, lane.height,
          title_of(span, lane.has_microbatches));
      const std::string label = whole(lane.has_microbatches ? span.microbatch : span.batch);
      const bool is_pass = span.name.starts_with("forward") || span.name.starts_with("backward");
      if (is_pass && lane.height == kHighLane && width > kWidthOfDigit * (label.size() + 0.5)) {
        spans += html("<text class='batch' x='{:.2f}%' y='15'>{}</text>", left + width / 2, label);
      }
    }
    return spans;
  }

  Axis axis_;
  std::map<std::string_view, const char*> drawn_;
};

}  // namespace

Excerpt typical_excerpt(const std::vector<Track>& tracks) {
  Entries entries = entries_of(tracks, "forward");
  if (entries.passes == 0) {
    entries = entries_of(tracks, "infer");
  }
  const std::vector<double>& times = entries.times;
  const std::size_t steps = std::clamp<std::size_t>(
      kReadablePasses * times.size() / std::max<std::size_t>(entries.passes, 1), 2, kMostSteps);
  if (times.size() <= steps) {
    return everything_in(tracks);
  }
  std::vector<Excerpt> candidates;
  const std::size_t margin = (times.size() - steps) / 4;
  for (std::size_t first = margin; first + steps + margin < times.size(); ++first) {
    candidates.push_back({times[first], times[first + steps] - times[first]});
  }
  std::ranges::sort(candidates, {}, &Excerpt::seconds);
  return candidates[(candidates.size() - 1) / 2];
}

Html timeline_section(const Page& page) {
  std::vector<std::pair<const ShownRun*, std::vector<Track>>> runs;
  double seconds = kUnknown;
  for (const ShownRun& run : page.runs) {
    std::vector<Track> tracks = tracks_of(run.summary.timeline);
    const double length = tracks.empty() ? 0 : typical_excerpt(tracks).seconds;
    if (length > 0 && std::isfinite(length)) {
      runs.emplace_back(&run, std::move(tracks));
      seconds = std::fmin(seconds, length);
    }
  }
  if (runs.empty()) {
    return {};
  }
  TimelinePainter painter(seconds);
  Html figures;
  for (const auto& [run, tracks] : runs) {
    figures += painter.figure(*run, tracks);
  }
  return section(
      "Timeline",
      fmt::format("{} of {} run, as recorded. In a gap, a stage waits.", duration(seconds),
                  runs.size() > 1 ? "each" : "the"),
      html("<p class='legend'>{}</p><div class='card'>\n{}</div>", painter.legend(), figures));
}

}  // namespace millrace::experiments::report
