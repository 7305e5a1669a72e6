#pragma once

#include <millrace/checkpoint.h>
#include <millrace/pipeline.h>

#include <c10/util/FunctionRef.h>

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "runtime/model/layers.h"

// A checkpoint's folder; docs/checkpoints.md has the format. One process may write to it at a time.

namespace millrace {

/// The two files of tensors.
enum class StatePart : std::uint8_t { weights, optimizer };

/// All that a pipeline remembers after a drain, but for its tensors.
struct Snapshot {
  Checkpoint about{};
  /// Without the stages' times.
  Stats counters{};
  std::uint64_t seed = 0;
  /// The learning rate, before `Options::lr_schedule` scales it.
  double lr = 0;
  std::string optimizer{};
};

/// Whatever happens meanwhile, the folder holds the earlier checkpoint or this one. `write_part`
/// must write that file atomically. Throws Error.
void write_snapshot(const std::filesystem::path& folder, const Snapshot& snapshot,
                    c10::function_ref<void(StatePart, const std::filesystem::path&)> write_part);

struct StoredSnapshot {
  Snapshot snapshot;
  std::filesystem::path weights;
  std::filesystem::path optimizer;
};

/// Checks the files' checksums. Throws InvalidArgument, naming what is missing or damaged.
StoredSnapshot read_snapshot(const std::filesystem::path& folder);

}  // namespace millrace
