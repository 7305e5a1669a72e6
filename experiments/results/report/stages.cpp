#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "experiments/results/report/html.h"
#include "experiments/results/report/page.h"

namespace millrace::experiments::report {
namespace {

/// `full` is the time that fills the width. An unknown time gets no bar.
Html time_bar(const char* style, double seconds, double full) {
  if (!(seconds >= 0 && full > 0)) {
    return {};
  }
  return html("<div class='{0}' style='width:{1:.1f}%' title='{0}: {2}'></div>", style,
              100 * seconds / full, duration(seconds));
}

Html paired_bars(const BalanceFigures::Figure& seconds, double full) {
  return html("{}{}", time_bar("predicted", seconds.predicted, full),
              time_bar("measured", or_unknown(seconds.measured), full));
}

/// The longest predicted or measured time among stages or cuts.
template <class Item>
double longest_of(const std::vector<Item>& items) {
  double longest = 0;
  for (const Item& item : items) {
    longest = std::max({longest, item.seconds.predicted, item.seconds.measured.value_or(0)});
  }
  return longest;
}

Html busy_bar(double busy, double waiting) {
  const double total = busy + waiting;
  if (!(total > 0)) {
    return {};
  }
  return html("<div class='stacked'>{}{}</div>", time_bar("busy", busy, total),
              time_bar("waiting", waiting, total));
}

/// The model from left to right: a cell for each layer, and a gap at each cut.
Html cut_strip(const Plan& plan) {
  const std::vector<PlanChunk> chunks = chunks_of(plan);
  Html strip;
  for (const PlanChunk& chunk : chunks) {
    Html cells;
    for (const std::string& layer : chunk.layers) {
      cells += html("<i title='layer {}, on stage {}'></i>", layer, chunk.stage);
    }
    strip += html("<div style='flex:{}'><p>{}</p><span><b>stage </b>{}</span></div>\n",
                  chunk.layers.size(), cells, chunk.stage);
  }
  return html("<div class='cut{}{}'>{}</div>", chunks.size() > 16 ? " many-chunks" : "",
              plan.layers.size() > 128 ? " many-layers" : "", strip);
}

/// The cells that begin a stage's row: its number, its device and its layers.
Cells stage_heading(const Plan& plan, int stage) {
  std::vector<std::string> ranges;
  for (const auto& [owner, layers, seconds] : chunks_of(plan)) {
    if (owner == stage) {
      ranges.push_back(layers.size() == 1 ? layers.front()
                                          : layers.front() + " to " + layers.back());
    }
  }
  return {html("{}", stage), text(stage < std::ssize(plan.devices) ? plan.devices[stage] : ""),
          text(fmt::to_string(fmt::join(ranges, ", ")))};
}

Html trained_stages_table(const Summary& run) {
  std::vector<double> predicted(run.plan.stages());
  for (const PlanChunk& chunk : chunks_of(run.plan)) {
    predicted[chunk.stage] += or_unknown(chunk.seconds);
  }
  std::vector<Cells> rows;
  for (int stage = 0; stage < run.plan.stages(); ++stage) {
    const bool has_run = stage < std::ssize(run.state.stage_times);
    const double busy = has_run ? run.state.stage_times[stage].busy_seconds : kUnknown;
    const double waiting = has_run ? run.state.stage_times[stage].waiting_seconds : kUnknown;
    Cells& row = rows.emplace_back(stage_heading(run.plan, stage));
    row.insert(row.end(), {text(predicted[stage] > 0 ? duration(predicted[stage]) : ""),
                           text(duration(busy)), text(duration(waiting)),
                           text(percent(busy / (busy + waiting), 0)), busy_bar(busy, waiting)});
  }
  return table({{"Stage", "label"},
                {"Device", "label"},
                {"Layers", "words"},
                {"Predicted, a batch"},
                {"Busy"},
                {"Waiting"},
                {"Share busy"},
                {"", "bars"}},
               rows);
}

Html timed_stages_table(const BalanceFigures& balance) {
  std::vector<Cells> rows;
  for (const auto& [seconds, bytes] : balance.stages) {
    Cells& row = rows.emplace_back(stage_heading(balance.run.plan, static_cast<int>(rows.size())));
    row.insert(row.end(),
               {text(duration(seconds.predicted)), text(duration(or_unknown(seconds.measured))),
                paired_bars(seconds, longest_of(balance.stages)), text(byte_size(bytes.predicted)),
                text(byte_size(or_unknown(bytes.measured)))});
  }
  return table({{"Stage", "label"},
                {"Device", "label"},
                {"Layers", "words"},
                {"Predicted"},
                {"Measured"},
                {"", "bars"},
                {"Predicted memory"},
                {"Measured memory"}},
               rows);
}

Html bar_legend(const Page& page) {
  const auto key = [](const char* name) { return legend_key(name, name); };
  if (page.has_trained()) {
    return html("<p class='legend'>{}{}</p>", key("busy"), key("waiting"));
  }
  return html("<p class='legend run1'>{}{}</p>", key("predicted"),
              page.kind == Page::Kind::prediction ? Html() : key("measured"));
}

}  // namespace

Html stages_section(const Page& page) {
  Html figures;
  for (const ShownRun& run : page.runs) {
    // A baseline has nothing to balance.
    if (run.summary.plan.stages() > (page.kind == Page::Kind::comparison ? 1 : 0)) {
      figures += html("<figure class='card {}'><figcaption>{}</figcaption>{}{}</figure>\n",
                      colour_class(run.colour), legend_key(run), cut_strip(run.summary.plan),
                      page.has_trained() ? trained_stages_table(run.summary)
                                         : timed_stages_table(*page.balance));
    }
  }
  return section("Stage balance",
                 page.has_trained()
                     ? "The cut, layer by layer. Busy and waiting times include the tests."
                     : "The cut, layer by layer, and each stage's work in one step.",
                 figures.empty() ? figures : html("{}{}", bar_legend(page), figures));
}

Html cuts_section(const Page& page) {
  if (page.has_trained() || page.balance->cuts.size() < 2) {
    return {};
  }
  const double longest = longest_of(page.balance->cuts);
  std::vector<Cells> rows;
  for (const auto& [name, balance, fits, seconds, slowdown] : page.balance->cuts) {
    rows.push_back({text(name), text(fmt::to_string(fmt::join(balance, ","))),
                    text(duration(seconds.predicted)), text(duration(or_unknown(seconds.measured))),
                    text(fits ? factor(slowdown) : "does not fit"), paired_bars(seconds, longest)});
  }
  const Html cuts = table({{"Cut", "label"},
                           {"Layers in each chunk", "words"},
                           {"Predicted"},
                           {"Measured"},
                           {"Relative"},
                           {"", "bars"}},
                          rows);
  return section("Other cuts", "The time of a step; shorter is better.",
                 html("{}<div class='card run1'>{}</div>", bar_legend(page), cuts));
}

}  // namespace millrace::experiments::report
