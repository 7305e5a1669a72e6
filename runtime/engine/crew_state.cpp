// The part of a Crew that reads and writes the weights and the optimizer's state.

#include <c10/core/InferenceMode.h>

#include "runtime/engine/crew.h"
#include "runtime/model/placement.h"

namespace millrace {

TensorMap Crew::copy_weights(bool of_all_layers) {
  TensorMap copies;
  const auto copy = [&](const NamedTensor& named) {
    if (!copies.contains(named.name)) {
      copies[named.name] = placed(named.tensor, at::kCPU, /*channels_last=*/false, /*copy=*/true);
    }
  };
  on_callers_streams([&](Chunk& chunk) {
    if (chunk.replica() == 0) {
      for_each_tensor(blueprint_.layers_of(chunk.index()), copy);
    }
  });
  if (of_all_layers) {
    for_each_tensor(blueprint_.layers, copy);
  }
  return copies;
}

void Crew::overwrite_weights(const TensorMap& weights) {
  if (weights.empty()) {
    return;
  }
  const c10::InferenceMode trainable_tensors(false);
  const auto overwrite_those_of = [&](std::span<const Layer> layers, std::optional<Holder> holder) {
    for_each_tensor(layers, [&](const NamedTensor& named) {
      const auto found = weights.find(named.name);
      if (found != weights.end() && blueprint_.holder_of(named.tensor) == holder) {
        overwrite(named.tensor, found->second);
      }
    });
  };
  await_callers_streams();  // A chunk may still be copying a weight for its stand-in.
  on_callers_streams([&](Chunk& chunk) {
    overwrite_those_of(blueprint_.layers_of(chunk.index()), Holder{chunk.replica(), chunk.index()});
  });
  overwrite_those_of(blueprint_.layers, std::nullopt);
  await_callers_streams();  // As after a drain, the weights may then be used on any stream.
}

void Crew::export_optimizer(TensorMap& into) {
  on_callers_streams([&](Chunk& chunk) {
    if (chunk.replica() == 0) {
      chunk.learner().updater().export_state(into);
    }
  });
}

void Crew::import_optimizer(const TensorMap& saved) {
  const c10::InferenceMode trainable_tensors(false);
  on_callers_streams([&](Chunk& chunk) { chunk.import_optimizer(saved); });
  await_callers_streams();
}

void Crew::move_other_layers_to_host() const {
  for_each_tensor(blueprint_.layers, [&](const NamedTensor& named) {
    if (!named.tensor.is_cpu() && !blueprint_.holder_of(named.tensor)) {
      named.tensor.set_data(named.tensor.variable_data().cpu());
    }
  });
}

}  // namespace millrace
