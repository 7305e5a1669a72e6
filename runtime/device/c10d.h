#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <vector>

#include "runtime/device/process_group.h"

// What the process groups of Gloo and NCCL have in common.

namespace millrace {

using Works = std::vector<c10::intrusive_ptr<c10d::Work>>;

inline c10::intrusive_ptr<c10d::Store> store_of(const GroupOptions& group_options) {
  return c10::intrusive_ptr<c10d::Store>::reclaim_copy(group_options.store.get());
}

/// In a group of two.
inline Works start_exchange(c10d::Backend& backend, std::span<const at::Tensor> sends,
                            std::span<const at::Tensor> receives) {
  const int peer = 1 - backend.getRank();
  Works works;
  for (const at::Tensor& tensor : receives) {
    std::vector one{tensor};
    works.push_back(backend.recv(one, peer, /*tag=*/0));
  }
  for (const at::Tensor& tensor : sends) {
    std::vector one{tensor};
    works.push_back(backend.send(one, peer, /*tag=*/0));
  }
  return works;
}

}  // namespace millrace
