#pragma once

#include <millrace/checkpoint.h>

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "experiments/results/summary.h"
#include "experiments/training/evaluation.h"
#include "experiments/training/experiment.h"

namespace millrace::experiments {

// What the programs keep in a checkpoint's notes.

/// The flags that decide a run's result, by name, with their values as text.
using TrainingFlags = std::map<std::string, std::string>;

struct SavedRun {
  std::filesystem::path folder{};
  Plan plan{};
  OnlineRule online{};
  TrainingFlags flags{};
  RunState state{};
  History history{};
  int format = 1;
};

/// Moves rows to the checkpoint's file of rows once there are many, so that the time of a save does
/// not grow with the run. The earlier checkpoint stays whole. Throws Error.
void archive_rows(RunState& state, const History& history,
                  const std::filesystem::path& checkpoint_folder);

std::string to_notes(const TrainingFlags& flags, const RunState& state, const History& history);

/// From the checkpoint in a run's folder, if it has one. Throws InvalidArgument if it is damaged.
std::optional<SavedRun> find_saved_run(const std::filesystem::path& run_folder);

// These decide what may change between a checkpoint and the run that resumes it.

TrainingFlags training_flags(const Experiment& experiment, const Config& config,
                             const Options& options, const Plan& plan);

/// Under "online", sets the micro-batches and the rule to the saved ones unless flags give them.
/// The defaults could differ, because they depend on the stages of `plan`.
Config with_saved_rule(Config config, const SavedRun& saved, const Experiment& experiment,
                       const Plan& plan);

/// Checks the flags that need no plan, and that the run does not end before the checkpoint's step.
/// Throws InvalidArgument, naming each flag that differs.
void require_same_training(const SavedRun& saved, const Experiment& experiment,
                           const Config& config);
/// Checks the schedule's flags in the same way. Any exact schedule may replace another.
void require_same_schedule(const SavedRun& saved, const Experiment& experiment,
                           const Options& options, const Plan& plan);

}  // namespace millrace::experiments
