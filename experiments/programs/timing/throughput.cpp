#include "experiments/programs/timing/throughput.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <future>
#include <vector>

namespace millrace::experiments {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kTargets = 64;
constexpr int kFewestSteps = 4;

double seconds_between(Clock::time_point start, Clock::time_point end) {
  return std::chrono::duration<double>(end - start).count();
}

/// When each result came out. The steady state is from `first_steady` to the end.
struct Arrivals {
  std::vector<Clock::time_point> times{};
  std::size_t first_steady = 0;
};

Arrivals pop_for(Pipeline& pipeline, double seconds, const std::atomic<bool>& abandoned) {
  // Until every stage has its weight versions and its optimizer's state, and its caches are warm.
  const auto warm_up_steps = 2 * static_cast<std::size_t>(pipeline.plan().stages());
  const double warm_up_seconds = seconds / 8;
  Arrivals arrivals;
  auto& [times, first_steady] = arrivals;
  while (!abandoned) {
    if (!pipeline.pop(std::chrono::milliseconds(100))) {
      continue;
    }
    times.push_back(Clock::now());
    if (first_steady == 0) {
      const bool is_warm = times.size() > warm_up_steps + 1 &&
                           seconds_between(times[1], times.back()) >= warm_up_seconds;
      first_steady = is_warm ? times.size() : 0;
    } else if (times.size() >= first_steady + kFewestSteps &&
               seconds_between(times[first_steady - 1], times.back()) >= seconds) {
      break;
    }
  }
  return arrivals;
}

}  // namespace

Throughput measure_throughput(Pipeline& pipeline, const Workload& workload, double seconds) {
  const std::vector<Batch> batches = workload.batches_for(pipeline.plan(), kTargets);

  std::atomic<bool> abandoned = false;
  std::future<Arrivals> popping =
      std::async(std::launch::async, [&] { return pop_for(pipeline, seconds, abandoned); });
  std::vector<Clock::time_point> accepted;
  try {
    while (popping.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
      const auto& [input, target] = batches[accepted.size() % kTargets];
      pipeline.push(input, target);
      accepted.push_back(Clock::now());
    }
  } catch (...) {
    abandoned = true;
    throw;
  }
  const auto [times, first_steady] = popping.get();
  pipeline.drain();
  while (pipeline.try_pop()) {
  }

  std::vector<double> latencies;
  for (std::size_t step = first_steady; step < times.size(); ++step) {
    latencies.push_back(std::max(seconds_between(accepted[step], times[step]), 0.0));
  }
  std::ranges::sort(latencies);
  const auto steps = static_cast<double>(latencies.size());
  const auto rows = static_cast<double>(workload.sample().input.tensor().size(0));
  return {
      .steps = std::ssize(latencies),
      .samples_per_second = steps * rows / seconds_between(times[first_steady - 1], times.back()),
      .median_latency = latencies[latencies.size() / 2],
      .p99_latency = latencies[static_cast<std::size_t>(std::ceil(0.99 * steps)) - 1]};
}

}  // namespace millrace::experiments
