#pragma once

#include <span>

#include "experiments/data/batch.h"

namespace millrace::experiments {

/// Keeps images on a GPU as bytes, so that each step copies only the samples' indices to it.
class DeviceImages {
 public:
  /// `images` must outlive this object.
  DeviceImages(const Images& images, const Preprocessing& preprocessing, at::Device device);

  /// Whether the images fit into the margin of memory that the planner leaves free on a device.
  static bool fit(const Images& images, std::int64_t device_memory);

  /// Gives the same bits as `gather` on the host. The targets are on the CPU.
  [[nodiscard]] TensorBatch gather(std::span<const std::int64_t> samples,
                                   std::span<const Crop> crops = {}) const;

 private:
  /// Copies numbers to the device asynchronously.
  [[nodiscard]] at::Tensor send(std::span<const std::int64_t> numbers) const;
  [[nodiscard]] at::Tensor cut_out(const at::Tensor& bytes, std::span<const Crop> crops) const;

  const Images& images_;
  at::Tensor pixels_;
  /// A look-up table from a byte to its normalised value, and each channel's offset in that table.
  at::Tensor values_;
  at::Tensor channel_starts_;
};

}  // namespace millrace::experiments
