#include "partition/measure/scratch_state.h"

#include <c10/core/InferenceMode.h>

#include <unordered_set>

#include "runtime/util/tensors.h"

namespace millrace {

ScratchState::ScratchState(std::span<const Layer> layers, at::Device memory, bool channels_last) {
  const c10::InferenceMode normal_tensors(false);
  std::unordered_set<const void*> seen;
  // All copies first, so that running out of memory leaves the layers untouched.
  for (const Layer& layer : layers) {
    for (const NamedTensor& parameter : layer.parameters) {
      const at::Tensor& tensor = parameter.tensor;
      if (seen.insert(tensor.unsafeGetTensorImpl()).second) {
        swaps_.emplace_back(tensor, placed(tensor, memory, channels_last, /*copy=*/true));
        if (tensor.requires_grad()) {
          trainable_.push_back(parameter);
        }
      }
    }
    for (const auto& [name, buffer] : layer.buffers) {
      if (seen.insert(buffer.unsafeGetTensorImpl()).second) {
        swaps_.emplace_back(
            buffer, buffer.variable_data().to(memory, buffer.scalar_type(), false, /*copy=*/true));
      }
    }
  }
  swap();
}

void ScratchState::swap() {
  const c10::InferenceMode normal_tensors(false);
  for (auto& [tensor, other] : swaps_) {
    tensor.set_data(std::exchange(other, tensor.variable_data()));
  }
}

}  // namespace millrace
