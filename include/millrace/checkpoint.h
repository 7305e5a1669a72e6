#pragma once

#include <millrace/options.h>
#include <millrace/plan.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace millrace {

/// What a folder from `Pipeline::save` says about itself.
struct Checkpoint {
  /// Training batches so far: where to go on in the data.
  std::int64_t steps = 0;
  /// The plan and rule that ran. Loading needs neither; the same bits need that plan, and the
  /// options that the saving pipeline had.
  Plan plan{};
  OnlineRule online{};
  /// As given to `save`.
  std::string notes{};
  /// As given or chosen for the first batch after the latest drain, like `online.delay_per_stage`.
  /// Format 1 does not say, and gives 1, which is all that "online" took then.
  int microbatches = 1;
};

/// Nothing if no `save` to `folder` has ever finished. Checks every file against its checksum, and
/// throws InvalidArgument, naming a damaged one.
std::optional<Checkpoint> find_checkpoint(const std::filesystem::path& folder);

}  // namespace millrace
