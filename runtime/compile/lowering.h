#pragma once

#include "runtime/compile/graph.h"

namespace millrace::compile {

/// Replaces calls of libtorch with millrace's kernels, where those cover them and are faster.
void lower(Graph& graph);

}  // namespace millrace::compile
