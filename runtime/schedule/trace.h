#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/schedule/action.h"

namespace millrace {

/// An action, or a transfer.
struct TraceEntry {
  /// `exchange` for a transfer.
  Op op = Op::exchange;
  /// Lives as long as the trace.
  const char* name = "";
  /// Its batch counts over the pipeline's whole life. A link does not know whose work it carries.
  Work work{.chunk = kCaller};
  std::int64_t bytes = 0;
  /// Equal for a message's sending and the action that uses it; 0 for none.
  std::uint64_t arrow = 0;
  int track = 0;
  // In seconds since the trace began.
  double start = 0;
  double end = 0;
  int replica = 0;
};

/// What a pipeline did, and when. Any thread may call it.
class Trace {
 public:
  using Clock = std::chrono::steady_clock;

  /// The traces of two ranks have no arrow in common.
  explicit Trace(std::size_t capacity, int rank = 0)
      : capacity_(capacity), arrows_(static_cast<std::uint64_t>(rank) << 40U) {}

  /// A row of the timeline, whose entries do not overlap.
  int add_track(std::string name);
  std::uint64_t new_arrow();
  [[nodiscard]] double seconds_at(Clock::time_point time) const {
    return std::chrono::duration<double>(time - origin_).count();
  }
  /// Only counts the entry once the trace is full.
  void add(const TraceEntry& entry);
  [[nodiscard]] bool has_room() const;

  /// What has been added since the last call, for the `merge` of another process's trace.
  std::string take_news();
  /// Lines the times up by the hosts' clocks, and keeps the earliest entries that fit.
  void merge(int rank, std::string_view news);

  [[nodiscard]] std::deque<TraceEntry> entries() const;
  /// In the Trace Event Format.
  [[nodiscard]] std::string to_json() const;

 private:
  const std::size_t capacity_;
  const Clock::time_point origin_ = Clock::now();
  const std::chrono::system_clock::time_point wall_origin_ = std::chrono::system_clock::now();
  mutable std::mutex mutex_;
  std::vector<std::string> tracks_;
  std::deque<TraceEntry> entries_;
  std::uint64_t arrows_;
  std::int64_t dropped_ = 0;

  // What `take_news` has given.
  std::size_t told_entries_ = 0;
  std::int64_t told_dropped_ = 0;
  // Of merged entries. By rank and that one's number.
  std::map<std::pair<int, int>, int> merged_tracks_;
  std::set<std::string> merged_names_;
};

/// Throws InvalidArgument if there is none.
const Trace& require_trace(const Trace* trace);

/// The start of a text from `Trace::to_json`, with at most that many events.
std::string shortened_trace(std::string_view text, std::size_t events);

}  // namespace millrace
