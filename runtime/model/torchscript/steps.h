#pragma once

// Splits the `forward` of a Sequential into one graph per child.
//
// Calling each child's own `forward` would not do. The tracer rewrites their signatures: an
// Identity takes and returns nothing, a tuple becomes separate arguments, a tied weight or shared
// submodule becomes an extra argument, and a second use of a module becomes the method `forward1`.
// Only the parent's graph knows how to call them.

#include <algorithm>
#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "runtime/model/torchscript/introspection.h"

namespace millrace::script {

/// One child's share of its parent's `forward`.
struct Step {
  std::string name;
  jit::Module callee;
  /// The method of `callee`, if the step does nothing but hand its input to it.
  std::optional<std::string> only_calls;
  /// Takes `callee`, the input, and then `borrowed`.
  std::shared_ptr<jit::Graph> graph;
  /// Tensors and modules that the child shares with others, where a trace made them arguments.
  std::vector<c10::IValue> borrowed;

  [[nodiscard]] c10::TypePtr input_type() const { return graph->inputs()[1]->type(); }
  [[nodiscard]] c10::TypePtr output_type() const { return graph->outputs().front()->type(); }
};

/// The call to one child, with the nodes that pack its arguments and unpack its results.
struct Segment {
  jit::Node* call = nullptr;
  std::vector<jit::Node*> nodes;
};

/// Such a node does not depend on the input, so each step can have a copy.
inline bool is_static(const jit::Node& node) {
  return node.kind() == c10::prim::Constant || node.kind() == c10::prim::GetAttr;
}

/// Empty if the graph computes anything outside its children, as it does for a hook.
inline std::vector<Segment> find_segments(jit::Graph& graph) {
  std::vector<Segment> segments;
  std::vector<jit::Node*> pending;
  for (jit::Node* node : graph.nodes()) {
    const c10::Symbol kind = node->kind();
    const bool unpacks = kind == c10::prim::TupleUnpack || kind == c10::prim::ListUnpack;
    const bool packs = kind == c10::prim::TupleConstruct || kind == c10::prim::ListConstruct;
    if (kind == c10::prim::CallMethod) {
      pending.push_back(node);
      segments.push_back({.call = node, .nodes = std::exchange(pending, {})});
    } else if (unpacks && pending.empty() && !segments.empty()) {
      segments.back().nodes.push_back(node);
    } else if (unpacks || packs) {
      pending.push_back(node);
    } else if (!is_static(*node)) {
      return {};
    }
  }
  if (!segments.empty()) {
    segments.back().nodes.insert(segments.back().nodes.end(), pending.begin(), pending.end());
  }
  return segments;
}

/// The values that exist after `segment`, given those before it, and are still needed.
inline std::vector<jit::Value*> live_after(const Segment& segment, std::vector<jit::Value*> live) {
  for (jit::Node* node : segment.nodes) {
    live.insert(live.end(), node->outputs().begin(), node->outputs().end());
  }
  std::erase_if(live, [&](const jit::Value* value) {
    return std::ranges::none_of(value->uses(), [&](const jit::Use& use) {
      return use.user->isAfter(segment.nodes.back());
    });
  });
  return live;
}

/// One value crosses a cut as it is, and several tensors as a list.
inline bool can_cross_cut(const std::vector<jit::Value*>& values) {
  const auto is_tensor = [](const jit::Value* value) {
    return value->type()->kind() == c10::TypeKind::TensorType;
  };
  return values.size() == 1 || (!values.empty() && std::ranges::all_of(values, is_tensor));
}

/// What `value`, a chain of attribute look-ups on `self`, stands for.
inline c10::IValue resolve(const jit::Module& self, const jit::Value& value) {
  const jit::Node* node = value.node();
  if (node->kind() != c10::prim::GetAttr) {
    return self._ivalue();
  }
  return resolve(self, *node->input()).toModule().attr(node->s(c10::attr::name));
}

/// Leaves the step's name to the caller.
inline Step extract_step(const jit::Module& sequential, const Segment& segment,
                         const std::vector<jit::Value*>& inputs,
                         const std::vector<jit::Value*>& outputs) {
  jit::Value* callee = segment.call->input(0);
  const auto graph = std::make_shared<jit::Graph>();
  Step step{.callee = resolve(sequential, *callee).toModule(), .graph = graph};
  if (segment.nodes.size() == 1 && segment.call->inputs().slice(1).vec() == inputs &&
      segment.call->outputs().vec() == outputs) {
    step.only_calls = segment.call->s(c10::attr::name);
  }

  std::unordered_map<jit::Value*, jit::Value*> copies;
  copies[callee] = graph->addInput()->setType(callee->type());
  if (inputs.size() == 1) {
    copies[inputs.front()] = graph->addInput()->setType(inputs.front()->type());
  } else {
    jit::Value* list = graph->addInput()->setType(c10::ListType::ofTensors());
    jit::Node* unpack = graph->insertNode(graph->createListUnpack(list, inputs.size()));
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      copies[inputs[i]] = unpack->output(i);
    }
  }

  const auto copy_of = [&](jit::Value* value) {
    jit::Value*& copy = copies[value];
    if (copy == nullptr && value->node()->kind() == c10::prim::GetAttr) {
      step.borrowed.push_back(resolve(sequential, *value));
      copy = graph->addInput()->setType(value->type());
    } else if (copy == nullptr) {  // A constant, such as a default argument.
      copy = graph->insertNode(graph->createClone(value->node(), /*value_map=*/{}))->output();
    }
    return copy;
  };
  for (jit::Node* node : segment.nodes) {
    jit::Node* copy = graph->insertNode(graph->createClone(node, copy_of));
    for (std::size_t i = 0; i < node->outputs().size(); ++i) {
      copies[node->output(i)] = copy->output(i);
    }
  }

  const std::vector<jit::Value*> results = c10::fmap(outputs, copy_of);
  graph->registerOutput(
      results.size() == 1
          ? results.front()
          : graph->insertNode(graph->createList(c10::TensorType::get(), results))->output());
  return step;
}

/// Empty if the method does more than call each child in turn.
inline std::vector<Step> split_into_steps(const jit::Module& sequential,
                                          const std::string& method) {
  const std::shared_ptr<jit::Graph> graph = sequential.get_method(method).graph();
  const std::vector<Segment> segments = find_segments(*graph);
  if (graph->inputs().size() != 2 || segments.size() != sequential.children().size()) {
    return {};
  }
  std::vector<Step> steps;
  std::vector<jit::Value*> inputs{graph->inputs().back()};
  for (const auto& [name, child] : sequential.named_children()) {
    const Segment& segment = segments[steps.size()];
    std::vector<jit::Value*> outputs = live_after(segment, inputs);
    if (!can_cross_cut(outputs)) {
      return {};
    }
    Step& step = steps.emplace_back(extract_step(sequential, segment, inputs, outputs));
    step.name = name;
    // A trace leaves a placeholder without methods wherever else a module appears.
    if (step.callee._ivalue() != child._ivalue() && !child.get_methods().empty()) {
      return {};
    }
    inputs = std::move(outputs);
  }
  return steps;
}

}  // namespace millrace::script
