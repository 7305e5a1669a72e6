#include "runtime/trace/trace.h"

#include <millrace/error.h>

#include <fmt/format.h>

#include <cmath>
#include <iterator>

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

}  // namespace millrace
