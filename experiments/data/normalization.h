#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "experiments/datasets/dataset.h"

namespace millrace::experiments {

/// Per channel, a value becomes (value - mean) / stddev. A pixel's value is from 0 to 1.
struct Normalization {
  std::vector<double> mean{};
  std::vector<double> stddev{};

  bool operator==(const Normalization&) const = default;
};

/// A channel that never varies gets a deviation of 1.
Normalization measure_normalization(const Images& images);

using Metadata = std::map<std::string, std::string>;

/// Entries for a safetensors file's metadata, from which the same bits are read back.
Metadata to_metadata(const Normalization& normalization);
bool has_normalization(const Metadata& metadata);
/// Throws InvalidArgument if the entries are there but are not for `channels` channels.
std::optional<Normalization> normalization_from(const Metadata& metadata, std::int64_t channels);

}  // namespace millrace::experiments
