#include "experiments/data/device_images.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

namespace millrace::experiments {
namespace {

constexpr std::int64_t kByteValues = 256;

/// One image with every byte in every channel.
Images every_byte(std::int64_t channels) {
  Images image{.channels = channels, .height = 1, .width = kByteValues, .labels = {0}};
  image.pixels.resize(channels * kByteValues);
  std::iota(image.pixels.begin(), image.pixels.end(), std::uint8_t{0});
  return image;
}

}  // namespace

DeviceImages::DeviceImages(const Images& images, const Preprocessing& preprocessing,
                           at::Device device)
    : images_(images),
      pixels_(at::empty({images.size(), images.channels, images.height, images.width}, at::kByte)),
      values_(experiments::gather(every_byte(images.channels), std::array<std::int64_t, 1>{},
                                  preprocessing)
                  .inputs.flatten()
                  .to(device)),
      channel_starts_(at::arange(images.channels).mul(kByteValues).view({-1, 1, 1}).to(device)) {
  std::memcpy(pixels_.data_ptr(), images.pixels.data(), pixels_.nbytes());
  pixels_ = pixels_.to(device);
}

bool DeviceImages::fit(const Images& images, std::int64_t device_memory) {
  return !images.fetch && images.deep_pixels.empty() &&
         std::ssize(images.pixels) <= device_memory / 25;
}

TensorBatch DeviceImages::gather(std::span<const std::int64_t> samples,
                                 std::span<const Crop> crops) const {
  const at::Tensor labels = at::empty({std::ssize(samples)}, at::kLong);
  std::ranges::transform(samples, labels.data_ptr<std::int64_t>(),
                         [&](std::int64_t sample) { return images_.labels[sample]; });
  const at::Tensor bytes = pixels_.index_select(0, send(samples));
  return {
      .inputs = values_.take(channel_starts_.add(crops.empty() ? bytes : cut_out(bytes, crops))),
      .targets = labels};
}

at::Tensor DeviceImages::send(std::span<const std::int64_t> numbers) const {
  const at::Tensor pinned = at::empty(
      {std::ssize(numbers)}, at::TensorOptions(at::kLong).pinned_memory(pixels_.is_cuda()));
  std::ranges::copy(numbers, pinned.data_ptr<std::int64_t>());
  return pinned.to(pixels_.device(), /*non_blocking=*/true);
}

at::Tensor DeviceImages::cut_out(const at::Tensor& bytes, std::span<const Crop> crops) const {
  std::vector<std::int64_t> rows;
  std::vector<std::int64_t> columns;
  for (const Crop& crop : crops) {
    for (std::int64_t row = 0; row < images_.height; ++row) {
      rows.push_back(crop.source_row(row) + kCropPadding);
    }
    for (std::int64_t column = 0; column < images_.width; ++column) {
      columns.push_back(crop.source_column(column, images_.width) + kCropPadding);
    }
  }
  const at::Tensor padded = at::constant_pad_nd(bytes, std::vector(4, kCropPadding));
  const at::Tensor row_numbers = send(rows).view({-1, 1, images_.height, 1});
  return padded.gather(2, row_numbers.expand({-1, images_.channels, -1, padded.size(3)}))
      .gather(3, send(columns).view({-1, 1, 1, images_.width}).expand_as(bytes));
}

}  // namespace millrace::experiments
