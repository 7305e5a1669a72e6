#pragma once

#include <millrace/error.h>
#include <millrace/planner.h>

#include <algorithm>
#include <chrono>
#include <cmath>

namespace millrace {

/// The one loop that measures a step time, for a Pipeline or an Engine that keeps its results.
///
/// With `seconds` at 0, it pushes just `warm_up` batches and then the `steps` that it times.
/// Otherwise those are the least numbers: it warms up for an eighth of that time, times all of it,
/// and leaves out the last batches, which run in a pipeline that is emptying.
template <class AnyPipeline>
StepTimes time_steady_state(AnyPipeline& pipeline, std::span<const Batch> batches,
                            std::size_t warm_up, std::size_t steps, double seconds) {
  using Clock = std::chrono::steady_clock;
  const auto between = [](Clock::time_point start, Clock::time_point end) {
    return std::chrono::duration<double>(end - start).count();
  };
  std::vector<Clock::time_point> accepted;
  std::vector<Clock::time_point> finished;
  const std::int64_t completed_before = pipeline.stats().completed;
  const auto pop_all = [&] {
    const bool awaits_first = finished.empty() && pipeline.stats().completed > completed_before;
    while (const std::optional<Result> result = pipeline.pop({})) {
      finished.push_back(result->finished);
    }
    if (awaits_first && finished.empty()) {
      throw InvalidArgument("only a pipeline that keeps its results can be timed");
    }
  };
  const auto has_run_long_enough = [&] {
    while (warm_up < finished.size() && between(finished[0], finished[warm_up - 1]) < seconds / 8) {
      ++warm_up;
    }
    return finished.size() >= warm_up + steps &&
           between(finished[warm_up - 1], finished.back()) >= seconds;
  };

  while (seconds > 0 ? !has_run_long_enough() : accepted.size() < warm_up + steps) {
    const auto& [input, target] = batches[accepted.size() % batches.size()];
    pipeline.push(input, target);
    accepted.push_back(Clock::now());
    pop_all();
  }
  const std::size_t end = seconds > 0 ? finished.size() : accepted.size();
  pipeline.drain();
  pop_all();

  std::vector<double> latencies;
  for (std::size_t step = warm_up; step < end; ++step) {
    latencies.push_back(std::max(between(accepted[step], finished.at(step)), 0.0));
  }
  std::ranges::sort(latencies);
  const auto count = static_cast<double>(latencies.size());
  return {.steps = std::ssize(latencies),
          .step_seconds = between(finished[warm_up - 1], finished[end - 1]) / count,
          .median_latency = latencies[latencies.size() / 2],
          .p99_latency = latencies[static_cast<std::size_t>(std::ceil(0.99 * count)) - 1]};
}

}  // namespace millrace
