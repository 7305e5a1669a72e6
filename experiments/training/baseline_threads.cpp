#include "experiments/training/baseline_threads.h"

#include <millrace/error.h>

#include <algorithm>

#include "partition/measure/timed_run.h"
#include "runtime/device/cpu_quota.h"

namespace millrace::experiments {

int fastest_thread_count(const Experiment& experiment, const Job& job) {
  int best = usable_cpu_threads();
  if (job.resumed && job.resumed->threads_per_stage > 0) {
    return std::min(best, job.resumed->threads_per_stage);
  }
  if (best == 1) {
    return best;
  }

  const Model model = experiment.task().fresh_model();
  const std::vector<Layer> layers = flatten(*model.net);
  const Batch sample = experiment.task().rows(Split::train, 0, experiment.batch_size());
  const auto step_seconds = [&](int threads, int steps) {
    Options options = job.options;
    options.threads = threads;
    options.alone = true;
    return TimedRun(layers, sample, job.plan, options, system_backend()).time(steps).step_seconds;
  };

  try {
    constexpr double kSecondsATurn = 0.25;
    constexpr int kMostTurns = 3;
    const double step = std::max(step_seconds(best, 1), 1e-6);
    // A short run is not worth a long trial.
    const int steps = static_cast<int>(
        std::clamp(kSecondsATurn / step, 1.0, std::max(experiment.steps() / 10.0, 1.0)));
    const int turns = step > kSecondsATurn ? 1 : kMostTurns;
    // In turns, since the machine's speed may drift. Halving stops once it no longer pays.
    for (; best > 1; best /= 2) {
      std::vector<double> ratios;
      while (std::ssize(ratios) < turns) {
        ratios.push_back(step_seconds(best / 2, steps) / step_seconds(best, steps));
      }
      if (median(ratios) >= 1) {
        break;
      }
    }
  } catch (const NonFiniteLoss&) {  // NOLINT(bugprone-empty-catch): the run will report it.
  }
  return best;
}

}  // namespace millrace::experiments
