#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/util/json_fields.h"

// The text of an exported graph, as python/millrace/layers.py writes it. docs/models.md describes
// the format.

namespace millrace::graph {

inline constexpr JsonFormat kFormat{"graph", 1};

struct NodeSpec {
  /// Such as "aten::add.Tensor".
  std::string op{};
  /// By the names in the operator's schema.
  Json args{};
  /// How many values it gives, with the tensors of a list counted one by one.
  int results = 1;
  bool no_grad = false;
  /// "off" or a dtype. Empty leaves autocast as the stage has it.
  std::string autocast{};
};

/// Values are numbered: the inputs, then the tensors, then the nodes' results.
struct ProgramSpec {
  int inputs = 0;
  /// The keys of the stored tensors that it uses.
  std::vector<std::string> tensors{};
  std::vector<NodeSpec> nodes{};
  std::vector<int> outputs{};
};

struct StateSpec {
  std::string name{};
  /// The key of the stored tensor. Tied weights have the same.
  std::string tensor{};
  bool trainable = false;
};

struct LayerSpec {
  std::string name{};
  std::vector<StateSpec> parameters{};
  std::vector<StateSpec> buffers{};
  ProgramSpec training{};
  ProgramSpec evaluation{};
};

struct InputSpec {
  std::string dtype{};
  /// The example's. The guards say which others will do.
  std::vector<std::int64_t> shape{};
};

struct GraphSpec {
  std::vector<InputSpec> inputs{};
  /// These throw for an input whose shapes the graph was not traced for.
  ProgramSpec training_guards{};
  ProgramSpec evaluation_guards{};
  std::vector<LayerSpec> layers{};
};

void each_field(NodeSpec& node, auto field) {
  field("op", node.op, rules::kText);
  field("args", node.args,
        FieldRule{[](const Json& value) { return value.is_object(); }, "an object"});
  field("results", node.results, rules::kIndex.optional());
  field("no_grad", node.no_grad, rules::kFlag.optional());
  field("autocast", node.autocast, rules::kText.optional());
}

void each_field(ProgramSpec& program, auto field) {
  field("inputs", program.inputs, rules::kCount);
  field("tensors", program.tensors, rules::kText);
  field("nodes", program.nodes);
  field("outputs", program.outputs, rules::kIndex);
}

void each_field(StateSpec& state, auto field) {
  field("name", state.name, rules::kText);
  field("tensor", state.tensor, rules::kText);
  field("trainable", state.trainable, rules::kFlag.optional());
}

void each_field(LayerSpec& layer, auto field) {
  field("name", layer.name, rules::kText);
  field("parameters", layer.parameters);
  field("buffers", layer.buffers);
  field("training", layer.training);
  field("evaluation", layer.evaluation);
}

void each_field(InputSpec& input, auto field) {
  field("dtype", input.dtype, rules::kText);
  field("shape", input.shape, rules::kSize);
}

void each_field(GraphSpec& graph, auto field) {
  field("inputs", graph.inputs);
  field("training_guards", graph.training_guards);
  field("evaluation_guards", graph.evaluation_guards);
  field("layers", graph.layers);
}

}  // namespace millrace::graph
