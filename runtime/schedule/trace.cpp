#include "runtime/schedule/trace.h"

#include <millrace/error.h>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <utility>

namespace millrace {
namespace {

constexpr const char* kEnd = "\n]}\n";

/// Rounded before subtracting, so that entries which touch do not come to overlap.
double microseconds(double seconds) { return std::round(seconds * 1e9) / 1e3; }

// Not through a JSON library, which would take a kilobyte an entry. No text comes from users.
void append_entry(std::string& text, const TraceEntry& entry) {
  const auto out = std::back_inserter(text);
  const bool is_transfer = entry.op == Op::exchange;
  fmt::format_to(out, R"({{"ph":"X","pid":1,"tid":{},"cat":"{}","name":"{}","ts":{:.3f},)",
                 entry.track + 1, is_transfer ? "transfer" : "action", entry.name,
                 microseconds(entry.start));
  fmt::format_to(out, R"("dur":{:.3f},)", microseconds(entry.end) - microseconds(entry.start));
  if (entry.arrow != 0) {
    fmt::format_to(out, R"("bind_id":"{:#x}","flow_{}":true,)", entry.arrow,
                   is_transfer ? "out" : "in");
  }
  text += R"("args":{)";
  if (entry.work.chunk != kCaller) {
    fmt::format_to(out, R"("chunk":{},"batch":{},"microbatch":{}{})", entry.work.chunk,
                   entry.work.batch, entry.work.microbatch, is_transfer ? "," : "");
  }
  if (is_transfer) {
    fmt::format_to(out, R"("bytes":{})", entry.bytes);
  }
  text += "}}";
}

}  // namespace

int Trace::add_track(std::string name) {
  const std::lock_guard lock(mutex_);
  tracks_.push_back(std::move(name));
  return static_cast<int>(tracks_.size()) - 1;
}

std::uint64_t Trace::new_arrow() {
  const std::lock_guard lock(mutex_);
  return ++arrows_;
}

bool Trace::has_room() const {
  const std::lock_guard lock(mutex_);
  return entries_.size() < capacity_;
}

void Trace::add(const TraceEntry& entry) {
  const std::lock_guard lock(mutex_);
  if (entries_.size() < capacity_) {
    entries_.push_back(entry);
  } else {
    ++dropped_;
  }
}

std::deque<TraceEntry> Trace::entries() const {
  const std::lock_guard lock(mutex_);
  return entries_;
}

std::string Trace::to_json() const {
  const std::lock_guard lock(mutex_);
  std::string text = fmt::format(
      R"({{"otherData":{{"format":"millrace-trace","format_version":1,"dropped_events":{}}},)"
      "\n\"traceEvents\":[\n"
      R"({{"ph":"M","pid":1,"name":"process_name","args":{{"name":"millrace"}}}})",
      dropped_);
  for (std::size_t track = 0; track < tracks_.size(); ++track) {
    text += ",\n";
    text +=
        fmt::format(R"({{"ph":"M","pid":1,"tid":{},"name":"thread_name","args":{{"name":"{}"}}}})",
                    track + 1, tracks_[track]);
  }
  for (const TraceEntry& entry : entries_) {
    text += ",\n";
    append_entry(text, entry);
  }
  text += kEnd;
  return text;
}

const Trace& require_trace(const Trace* trace) {
  if (trace == nullptr) {
    throw InvalidArgument("there is no trace; set Options::trace");
  }
  return *trace;
}

std::string shortened_trace(std::string_view text, std::size_t events) {
  // Each event has a line, as has the header.
  std::size_t end = text.find(",\n");
  for (; events > 0 && end != std::string_view::npos; --events) {
    end = text.find(",\n", end + 1);
  }
  return end == std::string_view::npos ? std::string(text)
                                       : std::string(text.substr(0, end)) + kEnd;
}

std::string Trace::take_news() {
  const std::lock_guard lock(mutex_);
  nlohmann::json news{{"origin", wall_origin_.time_since_epoch() / std::chrono::nanoseconds(1)},
                      {"tracks", tracks_},
                      {"dropped", dropped_ - std::exchange(told_dropped_, dropped_)}};
  for (; told_entries_ < entries_.size(); ++told_entries_) {
    const TraceEntry& entry = entries_[told_entries_];
    news["entries"].push_back({entry.op, entry.name, entry.work.chunk, entry.work.batch,
                               entry.work.microbatch, entry.bytes, entry.arrow, entry.track,
                               entry.start, entry.end, entry.replica});
  }
  return news.dump();
}

void Trace::merge(int rank, std::string_view news) {
  const nlohmann::json told = nlohmann::json::parse(news);
  const std::chrono::nanoseconds origin(told.at("origin").get<std::int64_t>());
  const double shift =
      std::chrono::duration<double>(origin - wall_origin_.time_since_epoch()).count();

  const std::lock_guard lock(mutex_);
  dropped_ += told.at("dropped").get<std::int64_t>();
  for (int track = 0; track < std::ssize(told.at("tracks")); ++track) {
    if (merged_tracks_.try_emplace({rank, track}, tracks_.size()).second) {
      tracks_.push_back(told.at("tracks").at(track));
    }
  }
  if (!told.contains("entries")) {
    return;
  }
  for (const nlohmann::json& entry : told.at("entries")) {
    entries_.push_back({.op = entry.at(0),
                        .name = merged_names_.insert(entry.at(1).get<std::string>()).first->c_str(),
                        .work = {entry.at(2), entry.at(3), entry.at(4)},
                        .bytes = entry.at(5),
                        .arrow = entry.at(6),
                        .track = merged_tracks_.at({rank, entry.at(7).get<int>()}),
                        .start = entry.at(8).get<double>() + shift,
                        .end = entry.at(9).get<double>() + shift,
                        .replica = entry.at(10)});
  }
  std::ranges::sort(entries_, {}, &TraceEntry::end);
  if (entries_.size() > capacity_) {
    dropped_ += static_cast<std::int64_t>(entries_.size() - capacity_);
    entries_.resize(capacity_);
  }
}

}  // namespace millrace
