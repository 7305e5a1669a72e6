#include "experiments/data/normalization.h"

#include <millrace/error.h>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>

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

}  // namespace

Normalization measure_normalization(const Images& images) {
  const auto count = static_cast<double>(images.size() * images.height * images.width);
  Normalization normalization;
  for (std::int64_t channel = 0; channel < images.channels; ++channel) {
    // Whole numbers, which 64 bits hold exactly for a data set of any size within the limit.
    std::uint64_t sum = 0;
    std::uint64_t sum_of_squares = 0;
    images.with_pixels([&](auto pixels) {
      for (std::int64_t image = 0; image < images.size(); ++image) {
        for (const std::uint64_t pixel : images.plane(pixels, image, channel)) {
          sum += pixel;
          sum_of_squares += pixel * pixel;
        }
      }
    });
    const double white = images.deep_pixels.empty() ? 255 : 65535;
    const double mean = static_cast<double>(sum) / count;
    const double variance = (static_cast<double>(sum_of_squares) / count) - (mean * mean);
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

}  // namespace millrace::experiments
