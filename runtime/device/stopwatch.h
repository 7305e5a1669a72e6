#pragma once

#include <millrace/pipeline.h>

#include <deque>
#include <mutex>
#include <optional>
#include <string>

#include "runtime/device/backend.h"
#include "runtime/schedule/trace.h"

namespace millrace {

/// Times actions of one stream's work by its device's clock, and never waits for the device.
/// Any thread may call it.
///
/// A GPU's timed events are expensive, so unless a trace still has room, only a sample of its
/// actions is timed. The others are taken to last as long as the sampled ones before them.
class Stopwatch {
 public:
  /// With a trace, each action goes onto a new track of it.
  Stopwatch(Stream& stream, Trace* trace, std::string track);

  /// Calls `work`, which issues that action.
  void time(const TraceEntry& entry, c10::function_ref<void()> work);
  /// The time until the next action does not count as waiting. The stream must be idle.
  void pause();
  /// The times of the actions that have ended. It also writes those to the trace.
  StageStats totals();

 private:
  using Clock = Trace::Clock;

  /// On the host there is no event, and the time is known at once.
  struct Mark {
    EventPtr event;
    Clock::time_point time;
  };
  struct Lap {
    TraceEntry entry;
    Mark start;
    Mark end;
    /// The untimed actions since the previous lap.
    std::int64_t untimed_before = 0;
  };

  Mark mark() { return {stream_.record_timed(), Clock::now()}; }
  [[nodiscard]] Clock::time_point time_of(const Mark& mark) const;
  /// Whether to time the next action; if so, how many untimed ones came before it.
  std::optional<std::int64_t> sample();
  /// The time between the previous lap and this one.
  void count_gap(const Lap& lap);
  void count(const Lap& lap);
  void count_ended_laps();

  Stream& stream_;
  Trace* trace_;
  int track_;
  std::mutex mutex_;
  /// An event whose time on the host's clock is known.
  Mark anchor_;
  std::deque<Lap> running_;
  std::optional<Clock::time_point> last_end_;
  StageStats totals_;
  /// Since the last pause, and since the last lap.
  std::int64_t actions_ = 0;
  std::int64_t untimed_ = 0;
  /// The laps since the last untimed action, and their time.
  std::int64_t sampled_ = 0;
  double sampled_seconds_ = 0;
};

}  // namespace millrace
