#include "experiments/data/batch.h"

#include <millrace/error.h>

#include <ATen/ops/empty.h>
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

namespace millrace::experiments {
namespace {

using nlohmann::json;

constexpr const char* kMeanKey = "normalize.mean";
constexpr const char* kStddevKey = "normalize.std";

std::vector<double> parse_numbers(const Metadata& metadata, const char* key, std::int64_t count) {
  const auto entry = metadata.find(key);
  const json list = entry == metadata.end()
                        ? json()
                        : json::parse(entry->second, nullptr, /*allow_exceptions=*/false);
  const auto is_number = [](const json& value) { return value.is_number(); };
  if (!list.is_array() || std::ssize(list) != count ||
      !std::all_of(list.begin(), list.end(), is_number)) {
    throw InvalidArgument(fmt::format(
        "the weights' metadata '{}' must be a JSON list of {} numbers, one per channel of the data",
        key, count));
  }
  return list.get<std::vector<double>>();
}

template <class Pixel>
void cut_out(std::span<const Pixel> plane, std::int64_t width, const Crop& crop,
             std::vector<Pixel>& out) {
  const std::int64_t height = std::ssize(plane) / width;
  for (std::int64_t row = 0; row < height; ++row) {
    const std::int64_t y = crop.source_row(row);
    for (std::int64_t column = 0; column < width; ++column) {
      const std::int64_t x = crop.source_column(column, width);
      const bool is_inside = y >= 0 && y < height && x >= 0 && x < width;
      out[(row * width) + column] = is_inside ? plane[(y * width) + x] : 0;
    }
  }
}

/// One pass, on this thread alone: tensor operations would make three, and start a thread pool
/// that competes with the stages.
template <class Pixel, class Real>
void convert(const Images& images, std::span<const Pixel> pixels,
             std::span<const std::int64_t> samples, std::span<const Crop> crops,
             const std::optional<Normalization>& normalization, Real* out) {
  std::vector<Pixel> cropped(crops.empty() ? 0 : images.height * images.width);
  for (std::size_t i = 0; i < samples.size(); ++i) {
    for (std::int64_t channel = 0; channel < images.channels; ++channel) {
      const auto mean = static_cast<Real>(normalization ? normalization->mean[channel] : 0);
      const auto stddev = static_cast<Real>(normalization ? normalization->stddev[channel] : 1);
      std::span<const Pixel> plane = images.plane(pixels, samples[i], channel);
      if (!crops.empty()) {
        cut_out(plane, images.width, crops[i], cropped);
        plane = cropped;
      }
      out =
          std::ranges::transform(plane, out, [=](Pixel pixel) {
            return ((static_cast<Real>(pixel) / std::numeric_limits<Pixel>::max()) - mean) / stddev;
          }).out;
    }
  }
}

}  // namespace

Normalization measure_normalization(const Images& images) {
  const auto count = static_cast<double>(images.size() * images.height * images.width);
  // Whole numbers, so that the result does not depend on the blocks.
  __extension__ using Sum = unsigned __int128;
  std::vector<Sum> sums(images.channels);
  std::vector<Sum> sums_of_squares(images.channels);
  double white = 255;
  images.for_each_block([&](const Images& block) {
    white = block.deep_pixels.empty() ? white : 65535;
    block.with_pixels([&](auto pixels) {
      for (std::int64_t plane = 0; plane < block.size() * block.channels; ++plane) {
        std::uint64_t sum = 0;
        std::uint64_t sum_of_squares = 0;
        for (const std::uint64_t pixel : block.plane(pixels, 0, plane)) {
          sum += pixel;
          sum_of_squares += pixel * pixel;
        }
        sums[plane % block.channels] += sum;
        sums_of_squares[plane % block.channels] += sum_of_squares;
      }
    });
  });
  Normalization normalization;
  for (std::int64_t channel = 0; channel < images.channels; ++channel) {
    const double mean = static_cast<double>(sums[channel]) / count;
    const double variance = (static_cast<double>(sums_of_squares[channel]) / count) - (mean * mean);
    normalization.mean.push_back(mean / white);
    normalization.stddev.push_back(variance > 0 ? std::sqrt(variance) / white : 1);
  }
  return normalization;
}

Metadata to_metadata(const Normalization& normalization) {
  return {{kMeanKey, json(normalization.mean).dump()},
          {kStddevKey, json(normalization.stddev).dump()}};
}

bool has_normalization(const Metadata& metadata) {
  return metadata.contains(kMeanKey) || metadata.contains(kStddevKey);
}

std::optional<Normalization> normalization_from(const Metadata& metadata, std::int64_t channels) {
  if (!has_normalization(metadata)) {
    return std::nullopt;
  }
  Normalization normalization{.mean = parse_numbers(metadata, kMeanKey, channels),
                              .stddev = parse_numbers(metadata, kStddevKey, channels)};
  if (std::ranges::min(normalization.stddev) <= 0) {
    throw InvalidArgument(
        fmt::format("the weights' metadata '{}' must hold positive numbers", kStddevKey));
  }
  return normalization;
}

TensorBatch gather(const Images& images, std::span<const std::int64_t> samples,
                   const Preprocessing& preprocessing, std::span<const Crop> crops) {
  if (images.fetch) {
    std::vector<std::int64_t> all(samples.size());
    std::iota(all.begin(), all.end(), 0);
    return gather(images.fetch(samples), all, preprocessing, crops);
  }
  const std::int64_t rows = std::ssize(samples);
  TensorBatch batch{.inputs = at::empty({rows, images.channels, images.height, images.width},
                                        preprocessing.dtype),
                    .targets = at::empty({rows}, at::kLong)};
  images.with_pixels([&](auto pixels) {
    const auto& [normalization, dtype] = preprocessing;
    if (dtype == at::kDouble) {
      convert(images, pixels, samples, crops, normalization, batch.inputs.data_ptr<double>());
    } else {
      convert(images, pixels, samples, crops, normalization, batch.inputs.data_ptr<float>());
    }
  });
  std::ranges::transform(samples, batch.targets.data_ptr<std::int64_t>(),
                         [&](std::int64_t sample) { return images.labels[sample]; });
  return batch;
}

}  // namespace millrace::experiments
