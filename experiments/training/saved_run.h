#pragma once

#include <millrace/checkpoint.h>

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "experiments/results/metrics.h"
#include "experiments/training/evaluation.h"
#include "experiments/training/experiment.h"

namespace millrace::experiments {

// What the programs keep in a checkpoint's notes.

/// The books of a run.
struct RunState {
  std::int64_t steps = 0;
  /// How many it set out to make.
  std::int64_t planned_steps = 0;
  std::int64_t skipped_steps = 0;
  std::int64_t samples_seen = 0;
  double train_seconds = 0;
  /// The part of those that was lost to other programs.
  double contended_seconds = 0;
  /// 0 if the checkpoint does not say.
  int threads_per_stage = 0;
  ScoreSums since_last_test{};
  std::vector<Metrics> tests{};
  ScoreSums since_last_row{};
  std::vector<TrainRow> train_rows{};
  /// A window's samples, at their first forward pass. Nothing if a checkpoint has not kept count.
  std::optional<ScoreSums> fresh = ScoreSums();
  /// Since the cut last changed.
  std::vector<StageStats> stage_times{};

  /// The rows that are in the checkpoint's file of rows, and so not in its notes.
  struct Archive {
    std::size_t tests = 0;
    std::size_t train_rows = 0;
    std::uint64_t bytes = 0;
    std::uint32_t checksum = 0;
  } archive{};
};

/// The flags that decide a run's result, by name, with their values as text.
using TrainingFlags = std::map<std::string, std::string>;

struct SavedRun {
  std::filesystem::path folder{};
  Plan plan{};
  OnlineRule online{};
  TrainingFlags flags{};
  RunState state{};
  int format = 1;
};

/// Moves rows to the checkpoint's file of rows once there are many, so that the time of a save does
/// not grow with the run. The earlier checkpoint stays whole. Throws Error.
void archive_rows(RunState& state, const std::filesystem::path& checkpoint_folder);

std::string to_notes(const TrainingFlags& flags, const RunState& state);

/// From the checkpoint in a run's folder, if it has one. Throws InvalidArgument if it is damaged.
std::optional<SavedRun> find_saved_run(const std::filesystem::path& run_folder);

// What may change between a checkpoint and the run that goes on from it.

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
