#pragma once

#include <millrace/options.h>

#include <span>
#include <unordered_set>

#include "runtime/model/sharing.h"

namespace millrace {

using TensorSet = std::unordered_set<const c10::TensorImpl*>;

/// All that the classes in this folder know of a pipeline: one chunk, and the rules that it runs
/// under. The profiler makes one for each single layer.
struct ChunkSpec {
  const Options& options;
  /// All layers of the model, of which the chunk has `layer_count` from `first_layer` on.
  std::span<const Layer> model;
  int first_layer = 0;
  int layer_count = 1;
  at::Device memory = at::kCPU;
  bool channels_last = false;

  int index = 0;
  const Schedule* schedule = &kSequential;
  Topology topology{};
  TiedWeights tied_weights{};
  /// The tensors that several chunks in this process have.
  TensorSet shared{};
  /// Those of them for which an earlier chunk uses the model's own tensor object.
  TensorSet held_by_another{};

  [[nodiscard]] std::span<const Layer> layers() const {
    return model.subspan(first_layer, layer_count);
  }
  [[nodiscard]] int stage() const { return topology.stage_of(index); }
  [[nodiscard]] bool is_last() const { return first_layer + layer_count == std::ssize(model); }
};

}  // namespace millrace
