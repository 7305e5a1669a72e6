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
  /// The resolved options, with the chosen schedule in place of "auto".
  Options options{};
  Plan plan{};
  /// What the checkpoint holds, if the run is resumed.
  std::optional<SavedRun> resumed{};
  /// Whether a resumed run has no step left. Its summary then shows the saved plan, not `plan`.
  bool is_finished = false;
};

/// Under `partime`, the steps that the first stage needs between drains to learn from half of them.
/// 0 under other schedules.
std::int64_t fewest_steps_between_drains(const TrainingJob& job);

/// Takes the `given` plan or makes one, and tries it on every size of batch that the run will meet,
/// so that InvalidArgument is thrown before any training. Under `--resume`, the plan of a
/// checkpoint in `folder` wins if it still fits.
TrainingJob plan_job(const Experiment& experiment, const Config& config,
                     const std::optional<Plan>& given, const std::filesystem::path& folder);

}  // namespace millrace::experiments
