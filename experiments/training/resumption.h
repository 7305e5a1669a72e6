#pragma once

#include "experiments/training/experiment.h"
#include "experiments/training/saved_run.h"

// What may change between a checkpoint and the run that goes on from it.

namespace millrace::experiments {

TrainingFlags training_flags(const Experiment& experiment, const Config& config,
                             const Options& options, const Plan& plan);

/// Under "online", the micro-batches and the rule stay the saved ones on the stages of `plan`,
/// whatever the defaults are now, unless flags give them.
Config with_saved_rule(Config config, const SavedRun& saved, const Experiment& experiment,
                       const Plan& plan);

// Both throw InvalidArgument, naming each flag that differs.
/// What needs no plan, and that the run is not to end before the checkpoint.
void require_same_training(const SavedRun& saved, const Experiment& experiment,
                           const Config& config);
/// The rest. One exact schedule may stand for another.
void require_same_schedule(const SavedRun& saved, const Experiment& experiment,
                           const Options& options, const Plan& plan);

}  // namespace millrace::experiments
