#include "runtime/device/stopwatch.h"

#include <algorithm>
#include <utility>

namespace millrace {
namespace {

using Seconds = std::chrono::duration<double>;

/// A GPU gives intervals in single precision, which resolves a microsecond for about this long.
constexpr std::chrono::seconds kAnchorLife{8};

// Of each period's actions, the first are timed. They are consecutive, so as to span whole steps.
constexpr std::int64_t kSamplePeriod = 1024;
constexpr std::int64_t kSampleSize = 96;

}  // namespace

Stopwatch::Stopwatch(Stream& stream, Trace* trace, std::string track)
    : stream_(stream),
      trace_(trace),
      track_(trace != nullptr ? trace->add_track(std::move(track)) : 0),
      anchor_(mark()) {
  if (anchor_.event) {
    anchor_.event->wait();
    anchor_.time = Clock::now();
  }
}

std::optional<std::int64_t> Stopwatch::sample() {
  if (stream_.device().is_cpu() || (trace_ != nullptr && trace_->has_room())) {
    return 0;
  }
  const std::lock_guard lock(mutex_);
  if (actions_++ % kSamplePeriod < kSampleSize) {
    return std::exchange(untimed_, 0);
  }
  ++untimed_;
  return std::nullopt;
}

void Stopwatch::time(const TraceEntry& entry, c10::function_ref<void()> work) {
  const std::optional<std::int64_t> untimed_before = sample();
  if (!untimed_before) {
    stream_.annotate(entry.name, work);
    if (trace_ != nullptr) {
      trace_->add(entry);  // It is full, and counts what it drops.
    }
    return;
  }
  Lap lap{entry, mark(), {}, *untimed_before};
  stream_.annotate(entry.name, work);
  lap.end = mark();

  const std::lock_guard lock(mutex_);
  if (lap.end.event) {
    running_.push_back(std::move(lap));
    count_ended_laps();
  } else {
    count(lap);
  }
}

void Stopwatch::pause() {
  const std::lock_guard lock(mutex_);
  count_ended_laps();
  if (untimed_ > 0) {
    const Lap end{.start = mark(), .untimed_before = std::exchange(untimed_, 0)};
    end.start.event->wait();
    count_gap(end);
  }
  actions_ = sampled_ = 0;
  sampled_seconds_ = 0;
  last_end_.reset();
}

StageStats Stopwatch::totals() {
  const std::lock_guard lock(mutex_);
  try {
    count_ended_laps();
  } catch (const c10::Error&) {
    running_.clear();  // The device has failed, which the pipeline reports.
  }
  return totals_;
}

Stopwatch::Clock::time_point Stopwatch::time_of(const Mark& mark) const {
  if (!mark.event) {
    return mark.time;
  }
  const Seconds since(mark.event->seconds_since(*anchor_.event));
  return anchor_.time + std::chrono::duration_cast<Clock::duration>(since);
}

void Stopwatch::count_gap(const Lap& lap) {
  if (!last_end_) {
    return;
  }
  const double gap = Seconds(time_of(lap.start) - *last_end_).count();
  double busy = 0;
  if (lap.untimed_before > 0) {
    const double mean =
        std::exchange(sampled_seconds_, 0) / static_cast<double>(std::exchange(sampled_, 0));
    busy = std::min(gap, mean * static_cast<double>(lap.untimed_before));
  }
  totals_.busy_seconds += busy;
  totals_.waiting_seconds += gap - busy;
}

void Stopwatch::count(const Lap& lap) {
  count_gap(lap);
  const Clock::time_point start = time_of(lap.start);
  const Clock::time_point end = time_of(lap.end);
  totals_.busy_seconds += Seconds(end - start).count();
  sampled_seconds_ += Seconds(end - start).count();
  ++sampled_;
  last_end_ = end;
  if (end - anchor_.time > kAnchorLife) {
    anchor_ = {lap.end.event, end};
  }
  if (trace_ != nullptr) {
    TraceEntry entry = lap.entry;
    entry.track = track_;
    entry.start = trace_->seconds_at(start);
    entry.end = trace_->seconds_at(end);
    trace_->add(entry);
  }
}

void Stopwatch::count_ended_laps() {
  for (; !running_.empty() && running_.front().end.event->done(); running_.pop_front()) {
    count(running_.front());
  }
}

}  // namespace millrace
