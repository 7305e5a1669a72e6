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
  /// The learning rate, before `Options::lr_schedule` scales it.
  double lr = 0;
  std::string optimizer{};
  /// Parameters and buffers.
  TensorMap weights{};
  TensorMap optimizer_state{};
};

/// Whatever happens meanwhile, the folder holds the earlier checkpoint or this one. Throws Error.
void write_snapshot(const std::filesystem::path& folder, const Snapshot& snapshot,
                    const std::map<std::string, std::string>& weights_metadata = {});
/// Throws InvalidArgument, naming what is missing or damaged.
Snapshot read_snapshot(const std::filesystem::path& folder);

}  // namespace millrace
