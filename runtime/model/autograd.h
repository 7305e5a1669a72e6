#pragma once

#include <millrace/value.h>

#include <span>
#include <vector>

// Cutting an autograd graph in two, and differentiating the parts.

namespace millrace {

using Tensors = std::vector<at::Tensor>;

/// How a list of distinct tensors makes up a value. A tensor that a value holds twice travels
/// once and stays one tensor, as it would without the cut.
struct Packing {
  Value::Form form = Value::Form::tensor;
  /// For each place in the value, an index into the list; -1 for an undefined tensor.
  std::vector<int> places{};
  /// For each tensor in the list.
  std::vector<bool> requires_grad{};
  /// Those whose memory may overlap another's, which it no longer does after a transfer.
  std::vector<int> overlapping{};

  bool operator==(const Packing&) const = default;
};

struct Packed {
  Packing packing{};
  Tensors tensors{};
};

/// The tensors are still part of their graph.
Packed pack(const Value& value);
Value unpack(const Packed& packed);
/// The tensors without their graph, and without a copy.
Tensors detached(const Tensors& tensors);
/// Copies of the tensors, without their graph.
Tensors cloned(const Tensors& tensors);

/// The start of a new graph.
struct AutogradInput {
  Value value;
  /// For each packed tensor, the leaf that gets its gradient; undefined if it needs none.
  Tensors leaves;
};

/// Nothing is copied, yet a layer may change the value in place. If the previous graph still needs
/// those numbers, its backward pass throws, just as it would without the cut.
AutogradInput start_graph(const Packed& packed);

/// The gradient for each of `inputs`; undefined where there is none, as for an undefined input.
/// An undefined or missing entry of `output_gradients` counts as no gradient.
Tensors differentiate(const Tensors& outputs, const Tensors& output_gradients,
                      const Tensors& inputs, bool keep_graph = false);

/// Every leaf that the outputs' gradients would reach.
Tensors leaves_of(const Tensors& outputs);

/// Undefined and integer tensors count as finite. Waits for the device.
bool all_finite(std::span<const at::Tensor> tensors);
/// The same for the first few hundred numbers of a dense float32 or float64 tensor on the CPU,
/// which is cheap enough for every step. Any other tensor counts as finite.
bool starts_finite(const at::Tensor& tensor);

}  // namespace millrace
