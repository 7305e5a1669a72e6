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

/// The names of the runs' folders within `--out`, in the order of the runs. Throws InvalidArgument
/// if there is nothing to compare with the baseline.
std::vector<std::string> folders_of_comparison(const Config& config);

/// The runs of one seed, ready to train.
struct ComparisonPlan {
  TrainingJob baseline{};
  /// Why the baseline cannot run, if it is too big for one device.
  std::optional<std::string> baseline_obstacle{};
  std::vector<TrainingJob> pipelined{};
};

/// Plans every run of the first seed, so that none is refused after another has trained. Runs with
/// the same number of stages share one cut, except those that need more chunks. Throws
/// InvalidArgument.
ComparisonPlan plan_comparison(const Experiment& experiment, const Config& config);

/// Trains the runs one after the other, each into its own folder, until a stop signal. Later seeds
/// reuse the plans of the first.
Comparison run_comparison(Experiment experiment, const Config& config, ComparisonPlan planned,
                          const std::filesystem::path& folder);

}  // namespace millrace::experiments
