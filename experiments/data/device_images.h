#pragma once

#include <span>

#include "experiments/data/batch.h"

namespace millrace::experiments {

/// Images that stay on a device as bytes, so that a step sends it only their numbers.
class DeviceImages {
 public:
  /// `images` must outlive it.
  DeviceImages(const Images& images, const Preprocessing& preprocessing, at::Device device);

  /// Whether they take so little of a device's memory that the plan's margin covers them.
  static bool fit(const Images& images, std::int64_t device_memory);

  /// The very numbers of `gather`. The targets are on the CPU.
  [[nodiscard]] TensorBatch gather(std::span<const std::int64_t> samples,
                                   std::span<const Crop> crops = {}) const;

 private:
  /// Without making the host wait.
  [[nodiscard]] at::Tensor send(std::span<const std::int64_t> numbers) const;
  [[nodiscard]] at::Tensor cut_out(const at::Tensor& bytes, std::span<const Crop> crops) const;

  const Images& images_;
  at::Tensor pixels_;
  /// The value of each byte in each channel, and where each channel's start.
  at::Tensor values_;
  at::Tensor channel_starts_;
};

}  // namespace millrace::experiments
