#pragma once

#include <vector>

#include "runtime/compile/graph.h"

namespace millrace::compile {

/// Where each buffer lies, and when it is in use.
struct MemoryPlan {
  enum class Home : std::uint8_t {
    /// Given from outside, or not used at all.
    outside,
    /// In the micro-batch's own arena, which has all that outlives a pass.
    arena,
    /// In memory that all micro-batches share.
    scratch,
    /// In a tensor of its own, because it leaves the stage.
    tensor,
    /// In the tensor that a call of libtorch gives.
    result,
  };

  struct Entry {
    Home home = Home::outside;
    Index offset = 0;
    /// The positions of the first and the last node that use it, or -1.
    int first = -1;
    int last = -1;
  };

  /// By buffer.
  std::vector<Entry> entries;
  Index arena_bytes = 0;
  Index scratch_bytes = 0;
};

MemoryPlan plan_memory(Graph& graph);

}  // namespace millrace::compile
