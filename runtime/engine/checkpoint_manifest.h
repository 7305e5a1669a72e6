#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "runtime/engine/checkpoint_store.h"

namespace millrace {

/// What checkpoint.json holds.
struct Manifest {
  /// Without its tensors.
  Snapshot snapshot{};
  /// In the names of the tensors' files, which thus never replace those of the last checkpoint.
  std::int64_t generation = 0;
  std::uint32_t weights_checksum = 0;
  std::uint32_t optimizer_checksum = 0;
};

std::string to_json(const Manifest& manifest);
/// Throws InvalidArgument.
Manifest manifest_from_json(std::string_view text);

}  // namespace millrace
