#pragma once

#include <optional>
#include <span>
#include <unordered_map>

#include "runtime/comm/control_channel.h"
#include "runtime/engine/resolved_options.h"
#include "runtime/model/deferred.h"
#include "runtime/stage/chunk_spec.h"

namespace millrace {

/// One replica's copy of one chunk.
struct ChunkId {
  int replica = 0;
  int chunk = 0;

  bool operator==(const ChunkId&) const = default;
};

/// Everything about a pipeline that is settled before its first push. Its threads only read it.
struct PipelineSpec : ResolvedOptions {
  /// Throws InvalidArgument unless model, plan and options fit together. Changes nothing.
  PipelineSpec(std::vector<Layer> all_layers, const Plan& given_plan, const Options& given_options,
               const Cluster& cluster);

  /// The same on all ranks of `channel`, which is null in one process. All of them throw if any
  /// one's arguments are refused, or differ from rank 0's.
  static PipelineSpec agreed(std::vector<Layer> layers, const Plan& plan, const Options& options,
                             const Cluster& cluster, ControlChannel* channel);

  [[nodiscard]] std::span<const Layer> layers_of(int chunk) const;
  [[nodiscard]] ChunkSpec chunk_spec(const ChunkId& id, at::Device memory) const;

  /// The first chunk in this process that has the tensor. It uses the model's own tensor object,
  /// and the later ones use replicas.
  [[nodiscard]] std::optional<ChunkId> holder_of(const at::Tensor& tensor) const;

  [[nodiscard]] bool is_deferred(const at::Tensor& tensor) const {
    return deferred_set_.contains(tensor.unsafeGetTensorImpl());
  }
  /// Each pair of workers of which the first sends to the second, within a replica.
  [[nodiscard]] std::vector<std::pair<int, int>> connected_workers() const;

  std::vector<Layer> layers;
  /// With its balance, devices and layers filled in.
  Plan plan;
  TiedWeights tied_weights;
  std::vector<Deferred> deferred;
  /// Whether one module runs in several chunks here. No worker may then switch its mode.
  bool shares_modules = false;

 private:
  std::unordered_map<const c10::TensorImpl*, ChunkId> holders_;
  TensorSet shared_;
  TensorSet deferred_set_;
};

}  // namespace millrace
