#pragma once

#include <millrace/checkpoint.h>

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "experiments/output/metrics.h"
#include "experiments/training/evaluation.h"

// What the programs keep in a checkpoint's notes.

namespace millrace::experiments {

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
  Tally since_last_test{};
  std::vector<Metrics> tests{};
  Tally since_last_row{};
  std::vector<TrainRow> train_rows{};
  /// A window's samples, at their first forward pass. Nothing if a checkpoint has not kept count.
  std::optional<Tally> fresh = Tally();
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

}  // namespace millrace::experiments
