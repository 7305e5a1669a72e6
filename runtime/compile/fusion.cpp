#include "runtime/compile/fusion.h"

#include <algorithm>
#include <cmath>

namespace millrace::compile {
namespace {

using kernels::Activation;
using kernels::Formula;
using kernels::Function;

/// The activation that a formula applies or, given the functions for that, takes a gradient
/// through.
Activation activation_of(const Formula& formula, Function clamp = Function::clamp,
                         Function hardswish = Function::hardswish) {
  if (formula.function == clamp && formula.low == 0) {
    return std::isnan(formula.high) ? Activation::relu
                                    : (formula.high == 6 ? Activation::relu6 : Activation::none);
  }
  return formula.function == hardswish ? Activation::hardswish : Activation::none;
}

/// Whether a Map adds two different buffers as they are.
bool is_plain_sum(Node& map) {
  const Formula& formula = map.as<Map>()->formula;
  return formula.function == Function::add && formula.alpha == 1 &&
         map.inputs[0].buffer != map.inputs[1].buffer;
}

/// Answers questions about a graph while it is rewritten. Fusing leaves the counts of readers and
/// the writers of what is still in use as they are.
class Dataflow {
 public:
  explicit Dataflow(Graph& graph)
      : graph_(graph), uses_(graph), end_of_forward_(graph.end_of_forward()) {}

  /// The position of the one node that writes the temporary of which this is a whole view, or -1.
  [[nodiscard]] int producer_of(const View& view) const {
    return graph_.covers(view) && graph_.role_of(view) == Role::temporary &&
                   uses_.writers[view.buffer].size() == 1
               ? uses_.writers[view.buffer].front()
               : -1;
  }

  [[nodiscard]] bool has_one_reader(const View& view) const {
    const std::vector<int>& readers = uses_.readers[view.buffer];
    return !readers.empty() && readers.front() == readers.back();
  }

  /// The formula of the Map at that position, if it goes through all its tensors in one order.
  [[nodiscard]] const Formula* aligned_formula(int position) const {
    Node* const node = position >= 0 ? &graph_.nodes[position] : nullptr;
    const bool is_aligned = node != nullptr && node->is<Map>() &&
                            producer_of(node->outputs.front()) == position &&
                            std::ranges::all_of(node->inputs, [&](const View& input) {
                              return input.has_layout_of(node->outputs.front());
                            });
    return is_aligned ? &node->as<Map>()->formula : nullptr;
  }

  /// Whether the node at `position` would read the same at the other place.
  [[nodiscard]] bool can_move(int position, int to) const {
    const auto [first, last] = std::minmax(position, to);
    return (first < end_of_forward_) == (last < end_of_forward_) &&
           std::ranges::none_of(graph_.nodes[position].inputs,
                                [&, begin = first, end = last](const View& input) {
                                  return uses_.is_written_between(input, begin, end);
                                });
  }

  [[nodiscard]] const Uses& uses() const { return uses_; }

 private:
  Graph& graph_;
  Uses uses_;
  int end_of_forward_;
};

/// Whether the node's kernel can add that output to what is there.
bool can_accumulate(Node& node, std::size_t output) {
  if (const Convolution* const convolution = node.as<Convolution>()) {
    return convolution->pass == kernels::Pass::weight_gradient;
  }
  if (node.is<NormalizeBackward>()) {
    return output == NormalizeBackward::kOfWeight || output == NormalizeBackward::kOfBias;
  }
  return node.is<MatrixProduct>() || node.is<AccumulateProduct>() || node.is<Sum>() ||
         node.is<EmbeddingBackward>();
}

/// The gradient of a parameter that is used twice is a sum, whose terms can be added one by one.
void split_summed_gradients(Graph& graph) {
  const Dataflow flow(graph);
  std::vector<Node> accumulations;
  for (Node& node : graph.nodes) {
    if (node.is<Accumulate>()) {
      accumulations.push_back(std::exchange(node, {}));
    }
  }
  const Node end = std::move(graph.nodes.back());
  graph.nodes.pop_back();
  while (!accumulations.empty()) {
    Node node = std::move(accumulations.back());
    accumulations.pop_back();
    const View total = node.inputs.front();
    const int producer = flow.producer_of(total);
    if (flow.aligned_formula(producer) == nullptr || !is_plain_sum(graph.nodes[producer]) ||
        !flow.has_one_reader(total) ||
        !flow.can_move(producer, static_cast<int>(graph.nodes.size()))) {
      graph.nodes.push_back(std::move(node));
      continue;
    }
    for (const View& term : std::exchange(graph.nodes[producer], {}).inputs) {
      node.inputs.front().buffer = term.buffer;
      node.inputs.front().offset = term.offset;
      accumulations.push_back(node);
    }
  }
  graph.nodes.push_back(end);
}

/// Null unless the node's kernel has an epilogue with room for a ReLU.
bool* relu_of(Node& node) {
  if (Convolution* const convolution = node.as<Convolution>()) {
    return convolution->pass != kernels::Pass::weight_gradient ? &convolution->relu : nullptr;
  }
  return node.is<MatrixProduct>() ? &node.as<MatrixProduct>()->relu : nullptr;
}

bool take_addend(Node& node, const View& addend) {
  const Normalize* const norm = node.as<Normalize>();
  const bool* const relu = relu_of(node);
  if (norm != nullptr ? norm->activation != Activation::none : relu == nullptr || *relu) {
    return false;
  }
  View& place = node.inputs[norm != nullptr ? Normalize::kResidual : kAddend];
  if (place) {
    return false;
  }
  place = addend;
  return true;
}

bool take_activation(Node& node, Activation activation) {
  if (Normalize* const norm = node.as<Normalize>()) {
    if (norm->activation != Activation::none) {
      return false;
    }
    norm->activation = activation;
    return true;
  }
  bool* const relu = activation == Activation::relu ? relu_of(node) : nullptr;
  if (relu != nullptr) {
    *relu = true;
  }
  return relu != nullptr;
}

/// The Normalize from whose result the activation's backward pass could tell the same as from
/// `saved`, or null.
const Node* normalization_behind(Graph& graph, const Dataflow& flow, View saved,
                                 Activation activation) {
  // The result of a clamp shows where it has clamped as well as its input does.
  const Formula* const formula = flow.aligned_formula(flow.producer_of(saved));
  if (formula != nullptr && activation != Activation::hardswish &&
      activation_of(*formula) == activation) {
    saved = graph.nodes[flow.producer_of(saved)].inputs.front();
  }
  const int producer = flow.producer_of(saved);
  return producer >= 0 && graph.nodes[producer].is<Normalize>() ? &graph.nodes[producer] : nullptr;
}

}  // namespace

void fuse_accumulation(Graph& graph) {
  split_summed_gradients(graph);
  const Dataflow flow(graph);
  // By the position of the node that they follow.
  std::vector<std::vector<Node>> ready(graph.nodes.size());
  for (Node& node : graph.nodes) {
    if (!node.is<Accumulate>()) {
      continue;
    }
    const View gradient = node.inputs.front();
    const View sum = node.outputs.front();
    const int producer = flow.producer_of(gradient);
    if (producer > graph.end_of_forward() && flow.has_one_reader(gradient) &&
        gradient.has_layout_of(sum)) {
      Node& source = graph.nodes[producer];
      const auto output = std::ranges::find(source.outputs, gradient.buffer, &View::buffer);
      if (const LibtorchCall* const call = source.as<LibtorchCall>();
          call != nullptr && call->op.operator_name() == c10::OperatorName("aten::mm", "")) {
        source.operation = AccumulateProduct{};
      }
      if (can_accumulate(source, output - source.outputs.begin())) {
        output->buffer = sum.buffer;
        node = {};
        continue;
      }
    }
    const std::vector<int>& writers = flow.uses().writers[gradient.buffer];
    ready[std::max(writers.empty() ? 0 : writers.back(), graph.end_of_forward())].push_back(
        std::exchange(node, {}));
  }
  std::vector<Node> nodes;
  for (std::size_t position = 0; position < ready.size(); ++position) {
    nodes.push_back(std::move(graph.nodes[position]));
    std::ranges::move(ready[position], std::back_inserter(nodes));
  }
  graph.nodes = std::move(nodes);
}

void fuse_activation_gradients(Graph& graph) {
  const Dataflow flow(graph);
  for (int position = 0; position < std::ssize(graph.nodes); ++position) {
    Node& node = graph.nodes[position];
    NormalizeBackward* const norm = node.as<NormalizeBackward>();
    if (norm == nullptr) {
      continue;
    }
    const View masked = node.inputs[NormalizeBackward::kGradient];
    const int producer = flow.producer_of(masked);
    const Formula* const formula = flow.aligned_formula(producer);
    const Activation activation =
        formula != nullptr
            ? activation_of(*formula, Function::clamp_backward, Function::hardswish_backward)
            : Activation::none;
    if (activation == Activation::none) {
      continue;
    }
    const View gradient = graph.nodes[producer].inputs[0];
    const View saved = graph.nodes[producer].inputs[1];
    const Node* const forward = normalization_behind(graph, flow, saved, activation);
    if (forward != nullptr &&
        forward->inputs[kInverseDeviation].buffer == node.inputs[kInverseDeviation].buffer &&
        (!forward->inputs[kBias] || graph.role_of(forward->inputs[kBias]) == Role::parameter) &&
        flow.has_one_reader(masked) && flow.can_move(producer, position)) {
      norm->activation = activation;
      node.inputs[kBias] = forward->inputs[kBias];
      node.inputs[NormalizeBackward::kGradient] = gradient;
      graph.nodes[producer] = {};
    } else if (activation == Activation::relu && flow.can_move(position, producer) &&
               (!node.outputs.front() || flow.producer_of(node.outputs.front()) == position)) {
      norm->activation = activation;
      node.inputs[NormalizeBackward::kGradient] = gradient;
      node.inputs[NormalizeBackward::kActivated] = saved;
      node.outputs[NormalizeBackward::kOfResidual] = masked;
      graph.nodes[producer] = std::exchange(node, {});
    }
  }
}

void fuse_epilogues(Graph& graph) {
  const Dataflow flow(graph);
  for (int position = 0; position < std::ssize(graph.nodes); ++position) {
    const Formula* const formula = flow.aligned_formula(position);
    if (formula == nullptr) {
      continue;
    }
    Node& node = graph.nodes[position];
    const Activation activation = activation_of(*formula);
    const bool is_sum = is_plain_sum(node);
    // The later of two producers moves less far.
    const int later = flow.producer_of(node.inputs[1]) > flow.producer_of(node.inputs[0]) ? 1 : 0;
    for (const int operand : {later, 1 - later}) {
      const int producer = flow.producer_of(node.inputs[operand]);
      if (producer < 0 || !flow.has_one_reader(node.inputs[operand]) ||
          !flow.can_move(producer, position)) {
        continue;
      }
      Node& source = graph.nodes[producer];
      if (is_sum ? take_addend(source, node.inputs[1 - operand])
                 : activation != Activation::none && take_activation(source, activation)) {
        source.outputs.front().buffer = node.outputs.front().buffer;
        node = std::exchange(source, {});
        break;
      }
    }
  }
}

}  // namespace millrace::compile
