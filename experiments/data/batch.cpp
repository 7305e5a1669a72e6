#include "experiments/data/batch.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <limits>
#include <vector>

namespace millrace::experiments {
namespace {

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

Examples gather(const Images& images, std::span<const std::int64_t> samples,
                const Preprocessing& preprocessing, std::span<const Crop> crops) {
  const std::int64_t rows = std::ssize(samples);
  Examples batch{.inputs = at::empty({rows, images.channels, images.height, images.width},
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
