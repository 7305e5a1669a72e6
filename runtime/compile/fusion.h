#pragma once

#include "runtime/compile/graph.h"

namespace millrace::compile {

/// Has the kernels that make a parameter's gradient add it straight to its sum. Any other gradient
/// is added as soon as it is ready.
void fuse_accumulation(Graph& graph);

/// Moves an activation's backward pass into that of the batch norm before it. Where it can, that
/// one works the activation's input out again, so that it need not be kept.
void fuse_activation_gradients(Graph& graph);

/// Moves sums and activations into the batch norms, convolutions and matrix products before them.
void fuse_epilogues(Graph& graph);

}  // namespace millrace::compile
