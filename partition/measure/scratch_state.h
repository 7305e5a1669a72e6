#pragma once

#include <span>
#include <utility>
#include <vector>

#include "runtime/model/layers.h"

namespace millrace {

/// Points some layers' parameters and buffers at copies on a device, for as long as it lives.
class ScratchState {
 public:
  ScratchState(std::span<const Layer> layers, at::Device memory, bool channels_last);
  ~ScratchState() { swap(); }
  ScratchState(const ScratchState&) = delete;
  ScratchState& operator=(const ScratchState&) = delete;

  /// Each once.
  [[nodiscard]] const std::vector<NamedTensor>& trainable() const { return trainable_; }

 private:
  void swap();

  std::vector<NamedTensor> trainable_;
  /// Each tensor, with the memory that it does not have at present.
  std::vector<std::pair<at::Tensor, at::Tensor>> swaps_;
};

}  // namespace millrace
