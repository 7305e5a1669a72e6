#pragma once

#include <array>
#include <memory>
#include <vector>

#include "runtime/device/route.h"

namespace millrace {

/// NCCL connects each of its algorithms at first use, and chooses them by size. All-reduces of
/// these many floats at the start keep those handshakes out of the run.
inline constexpr std::array<std::int64_t, 3> kWarmUpSizes{1, 1 << 16, 1 << 22};

/// Sums tensors over several GPUs of this process with NCCL, on streams of its own.
class AllReduce {
 public:
  /// The GPUs all differ.
  AllReduce(Backend& backend, const std::vector<at::Device>& gpus);

  /// Takes a parcel from each GPU, with contiguous tensors of the same sizes and dtypes. Changes
  /// them in place, and does not wait.
  std::vector<Parcel> sum(std::vector<Parcel> parcels);
  void synchronize();

  [[nodiscard]] Wire* wire() const { return wire_.get(); }

 private:
  std::shared_ptr<Wire> wire_;
  std::vector<std::unique_ptr<Stream>> streams_;
};

}  // namespace millrace
