#pragma once

#include <millrace/checkpoint.h>
#include <millrace/pipeline.h>

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "runtime/model/layers.h"

// A checkpoint's folder; docs/checkpoints.md has the format. One process may write to it at a time.

namespace millrace {

/// All that a pipeline remembers after a drain. Its tensors are on the CPU.
struct Snapshot {
  Checkpoint about{};
  /// Without the stages' times.
  Stats counters{};
  std::uint64_t seed = 0;
  /// Before the schedule's factor.
  double lr = 0;
  std::string optimizer{};
  /// Parameters and buffers.
  TensorMap weights{};
  TensorMap optimizer_state{};
};

/// Sound or damaged.
bool has_checkpoint(const std::filesystem::path& folder);

/// Whatever happens meanwhile, the folder holds the earlier checkpoint or this one. Throws Error.
void write_snapshot(const std::filesystem::path& folder, const Snapshot& snapshot,
                    const std::map<std::string, std::string>& weights_metadata = {});
/// Throws InvalidArgument, naming what is missing or damaged.
Snapshot read_snapshot(const std::filesystem::path& folder);

/// Which save to its folder made this file, counted from 1. 0 for any other than a part.
std::int64_t generation_of(const std::filesystem::path& file);

/// The files there that saving has made, whole or not. The manifest comes first, so that removing
/// them in order never leaves a damaged checkpoint.
std::vector<std::filesystem::path> checkpoint_files(const std::filesystem::path& folder);
/// Those of them that a save which was cut off has left beside a checkpoint.
std::vector<std::filesystem::path> leftovers_in(const std::filesystem::path& folder);

}  // namespace millrace
