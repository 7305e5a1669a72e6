#pragma once

#include "runtime/util/tensors.h"

namespace millrace {

/// The input of a new autograd graph, after a cut.
struct AutogradInput {
  Value value;
  /// For each packed tensor, the leaf that gets its gradient; undefined if it needs none.
  Tensors leaves;
};

/// Copies nothing, yet a layer may change the value in place. If the previous graph still needs
/// those numbers, its backward pass throws, just as it would without the cut.
AutogradInput start_graph(const Packed& packed);

/// The gradient for each of `inputs`; undefined where there is none, as for an undefined input.
/// An undefined or missing entry of `output_gradients` counts as no gradient.
Tensors differentiate(const Tensors& outputs, const Tensors& output_gradients,
                      const Tensors& inputs, bool keep_graph = false);

/// A gradient of ones for each output that needs a gradient.
Tensors unit_seeds(const Tensors& outputs);

bool has_hooks(const at::Tensor& leaf);

/// Every leaf that the outputs' gradients would reach.
Tensors leaves_of(const Tensors& outputs);

}  // namespace millrace
