#pragma once

#include <millrace/options.h>
#include <millrace/plan.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace millrace {

/// What a folder from `Pipeline::save` says about itself.
struct Checkpoint {
  /// The number of training batches so far, which says where to go on in the data.
  std::int64_t steps = 0;
  /// The plan and the rule that ran. A checkpoint loads under any others too, but a run continues
  /// bit for bit only under this plan and the options that it had.
  Plan plan{};
  OnlineRule online{};
  /// The text that was given to `save`.
  std::string notes{};
  /// The micro-batches of the first batch after the latest drain; `online.delay_per_stage` is for
  /// that batch too. A checkpoint of format 1 gives 1, which is all that "online" took then.
  int microbatches = 1;
};

/// Returns nothing if no `save` to `folder` has ever finished. Checks every file against its
/// checksum, and throws InvalidArgument, naming a damaged one.
std::optional<Checkpoint> find_checkpoint(const std::filesystem::path& folder);

// For a program that manages the folder itself. These read no tensors.

/// Whether a save has finished there, even if its files have been damaged since.
bool has_checkpoint(const std::filesystem::path& folder);

/// The files that saving has made there, finished or not. Removing them in this order never leaves
/// a damaged checkpoint.
std::vector<std::filesystem::path> checkpoint_files(const std::filesystem::path& folder);

/// Those of them that an interrupted save has left beside the checkpoint.
std::vector<std::filesystem::path> leftovers_in(const std::filesystem::path& folder);

/// Which save to its folder wrote this file of tensors, counted from 1; 0 for any other file.
std::int64_t generation_of(const std::filesystem::path& file);

}  // namespace millrace
