#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <memory>
#include <span>
#include <vector>

namespace c10d {
class Store;
}

namespace millrace {

/// Some processes, connected by Gloo for host memory or by NCCL for a GPU each.
///
/// Nothing is buffered: a transfer ends only once the others have made the matching call. On the
/// host a call returns then. On a GPU it returns at once, and the calling thread's stream waits.
class ProcessGroup {
 public:
  virtual ~ProcessGroup() = default;

  /// For a group of two processes: issues the sends and the receives together. The tensors are
  /// contiguous, and none is empty.
  virtual void exchange(std::span<const at::Tensor> sends,
                        std::span<const at::Tensor> receives) = 0;
  /// Replaces a contiguous tensor with the sum of everyone's.
  virtual void all_reduce(const at::Tensor& tensor) = 0;
  /// Throws if a transfer has failed after its call returned.
  virtual void check() {}
  /// For any thread. Ends the calls under way, here and at the others, and all later ones.
  virtual void close() noexcept = 0;
};

/// Where the members of a new process group find each other.
struct GroupOptions {
  /// No other group uses its keys. A plain pointer to it keeps c10d's headers from most files.
  std::shared_ptr<c10d::Store> store;
  /// The members' ranks in the job, in rising order.
  std::vector<int> ranks{};
  /// This process's index in `ranks`.
  int place = 0;
  std::chrono::milliseconds timeout{};

  [[nodiscard]] int size() const { return static_cast<int>(ranks.size()); }
};

}  // namespace millrace
