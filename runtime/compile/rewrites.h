#pragma once

// Rewrites that leave a graph's results as they are. `optimize` in executable.cpp has their order.

#include "runtime/compile/graph.h"

namespace millrace::compile {

/// Before lowering. The gradient of a mean over an image is not channels-last, and passes its
/// layout on. This gives it the layout of the images that it will meet.
void keep_gradients_channels_last(Graph& graph);

/// Gives each Map that overwrites a whole buffer a new one. Most buffers then have one writer,
/// which is what the other rewrites look for.
void undo_in_place(Graph& graph);

/// The reverse, for whatever node is the last to read an input like its output.
void redo_in_place(Graph& graph);

/// Removes copies of tensors that never change, and nodes whose results nobody reads.
void remove_needless_nodes(Graph& graph);

/// Moves what only the parameters' gradients need to a third pass.
void split_backward(Graph& graph);

}  // namespace millrace::compile
