#pragma once

#include <millrace/options.h>
#include <millrace/plan.h>

#include <optional>
#include <span>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "runtime/engine/resolved_options.h"
#include "runtime/model/layer.h"
#include "runtime/model/sharing.h"

namespace millrace {

/// The chunk that computes with a tensor object of the user's network.
struct Holder {
  int replica = 0;
  int chunk = 0;

  bool operator==(const Holder&) const = default;
};

/// Everything about a pipeline that is settled before its first push. Its threads only read it.
struct PipelineSpec {
  /// Throws InvalidArgument unless model, plan and options fit together. Changes nothing.
  PipelineSpec(std::vector<Layer> all_layers, const Plan& given_plan, Options given_options,
               const Backend& backend);

  [[nodiscard]] int first_layer_of(int chunk) const;
  [[nodiscard]] std::span<const Layer> layers_of(int chunk) const;

  /// The first chunk in this process that has it. The others here have replicas.
  [[nodiscard]] std::optional<Holder> holder_of(const at::Tensor& tensor) const;
  /// Whether several chunks here have it.
  [[nodiscard]] bool is_shared(const at::Tensor& tensor) const {
    return shared_.contains(tensor.unsafeGetTensorImpl());
  }
  /// From worker to worker, within the replicas.
  [[nodiscard]] std::vector<std::pair<int, int>> message_ways() const;

  std::vector<Layer> layers;
  Options options;
  Placement placement;
  /// Complete, unlike the given one.
  Plan plan;
  TiedWeights tied_weights;
  Topology topology;
  /// Whether one module object runs in several chunks here. No worker may then switch its mode.
  bool shares_modules = false;

 private:
  std::unordered_map<const c10::TensorImpl*, Holder> holders_;
  std::unordered_set<const c10::TensorImpl*> shared_;
};

}  // namespace millrace
