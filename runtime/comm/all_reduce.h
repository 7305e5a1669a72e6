#pragma once

#include <array>
#include <memory>
#include <vector>

#include "runtime/comm/route.h"

namespace millrace {

/// NCCL connects each of its algorithms at first use, and chooses them by size. All-reduces of
/// these many floats at the start keep those handshakes out of the run.
inline constexpr std::array<std::int64_t, 3> kWarmUpSizes{1, 1 << 16, 1 << 22};

/// Sums tensors over several GPUs of this process with NCCL, on streams of its own.
class AllReduce {
 public:
  /// The GPUs all differ.
  AllReduce(Backend& backend, const std::vector<at::Device>& gpus);

  /// Takes a payload from each GPU, with contiguous tensors of the same sizes and dtypes. Changes
  /// them in place, and does not wait.
  std::vector<Payload> sum(std::vector<Payload> payloads);
  void synchronize();

  [[nodiscard]] Communicator* communicator() const { return communicator_.get(); }

 private:
  std::shared_ptr<Communicator> communicator_;
  std::vector<std::unique_ptr<Stream>> streams_;
};

}  // namespace millrace
