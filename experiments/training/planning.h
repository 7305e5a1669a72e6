#pragma once

#include <millrace/options.h>
#include <millrace/plan.h>

#include <optional>

#include "experiments/cli/config.h"
#include "experiments/training/experiment.h"
#include "experiments/training/saved_run.h"

namespace millrace::experiments {

/// One run, ready to train.
struct TrainingJob {
  Config config{};
  /// With the chosen schedule in place of "auto".
  Options options{};
  Plan plan{};
  /// Where its checkpoint left off.
  std::optional<RunState> resumed{};
  /// If nothing is left to do: the run whose figures these are, whatever the plan is now.
  std::optional<SavedRun> finished{};
};

/// With which the first stage learns from half of them.
std::int64_t fewest_steps_between_drains(const TrainingJob& job);

/// Takes the `given` plan or makes one, and tries it on every kind of batch that the run will
/// meet. So whatever would be refused is refused here, with InvalidArgument, before any training.
/// Under `--resume`, a checkpoint in `folder` has its own plan, which wins where it fits.
TrainingJob plan_job(const Experiment& experiment, const Config& config,
                     const std::optional<Plan>& given, const std::filesystem::path& folder);

}  // namespace millrace::experiments
