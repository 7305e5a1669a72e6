#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "experiments/data/formats/image_dataset.h"
#include "experiments/data/formats/random.h"

namespace millrace::experiments {

inline constexpr std::int64_t kCropPadding = 4;

/// A random crop and flip of an image that is padded with black.
struct Crop {
  /// Each from -kCropPadding to kCropPadding.
  std::int64_t down = 0;
  std::int64_t right = 0;
  bool flipped = false;

  /// Where a pixel comes from, which may be outside the image.
  [[nodiscard]] std::int64_t source_row(std::int64_t row) const { return row + down; }
  [[nodiscard]] std::int64_t source_column(std::int64_t column, std::int64_t width) const {
    return (flipped ? width - 1 - column : column) + right;
  }
};

/// Draws a crop for each sample. It depends only on the seed, the epoch and the sample's index.
inline std::vector<Crop> draw_crops(std::uint64_t seed, std::int64_t epoch,
                                    std::span<const std::int64_t> samples) {
  // The streams from 0 up belong to the shuffle.
  const std::uint64_t seed_of_epoch = Random(seed, -1 - epoch).next();
  std::vector<Crop> crops;
  for (const std::int64_t sample : samples) {
    Random random(seed_of_epoch, sample);
    const auto shift = [&] {
      return static_cast<std::int64_t>(random.below((2 * kCropPadding) + 1)) - kCropPadding;
    };
    crops.push_back({.down = shift(), .right = shift(), .flipped = random.below(2) == 1});
  }
  return crops;
}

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

/// How samples become a model's input.
struct Preprocessing {
  /// Without a normalisation, pixels are only scaled to the range from 0 to 1.
  std::optional<Normalization> normalization{};
  /// Float or double.
  at::ScalarType dtype = at::kFloat;
};

struct TensorBatch {
  at::Tensor inputs{};
  at::Tensor targets{};
};

/// Collates the images with these indices into a batch. `crops` is empty, or has one crop for each
/// sample.
TensorBatch gather(const Images& images, std::span<const std::int64_t> samples,
                   const Preprocessing& preprocessing, std::span<const Crop> crops = {});

}  // namespace millrace::experiments
