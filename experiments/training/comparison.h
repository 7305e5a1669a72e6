#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "experiments/cli/config.h"
#include "experiments/results/summary.h"
#include "experiments/training/experiment.h"
#include "experiments/training/planning.h"

namespace millrace::experiments {

/// Within `--out`, in the order of the runs. Throws InvalidArgument if there is nothing to compare
/// with the baseline.
std::vector<std::string> folders_of_comparison(const Config& config);

/// The runs of one seed, ready to train.
struct ComparisonPlan {
  TrainingJob baseline{};
  /// Why the baseline cannot run, if it is too big for one device.
  std::optional<std::string> baseline_obstacle{};
  std::vector<TrainingJob> pipelined{};
};

/// Plans every run of the first seed, so that none is refused after another has trained. Those
/// with as many stages share one cut, but for `interleaved`, which needs more chunks. Throws
/// InvalidArgument.
ComparisonPlan plan_comparison(const Experiment& experiment, const Config& config);

/// Trains one after the other, each into a folder of its own, until a stop signal. The later seeds
/// take the first one's plans.
Comparison run_comparison(Experiment experiment, const Config& config, ComparisonPlan planned,
                          const std::filesystem::path& folder);

}  // namespace millrace::experiments
