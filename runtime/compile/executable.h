#pragma once

#include <vector>

#include "runtime/compile/frame.h"
#include "runtime/compile/memory_plan.h"

namespace millrace::compile {

/// A chunk's passes for one shape, as flat lists of kernel calls on planned memory. An Execution
/// runs them. Only one thread at a time may use it.
struct Executable {
  struct Settings {
    bool channels_last = false;
    bool splits_backward = false;
  };

  /// A bit for each seed. All from the 64th on share one.
  using Seeds = std::uint64_t;
  static Seeds bit_of(std::size_t seed) { return Seeds{1} << std::min<std::size_t>(seed, 63); }

  struct Instruction {
    Step step;
    int layer = -1;
    bool draws = false;
    /// The buffers that get a tensor of their own before it, and that lose theirs after it.
    std::vector<int> allocated{};
    std::vector<int> released{};
    /// Its outputs are linear in these seeds, so without any of them it only has to clear
    /// `cleared`. None if it has to run in any case.
    Seeds seeds = 0;
    std::vector<int> cleared{};
  };

  struct Pass {
    std::vector<Instruction> instructions{};
    std::vector<View> results{};
    /// For each result, the seeds that it depends on.
    std::vector<Seeds> seeds_of_results{};
    /// The buffers that lose their tensor at the end.
    std::vector<int> released{};
  };

  /// A buffer that the backward pass reads, and that another stage or the loss can reach.
  struct Exposed {
    int buffer;
    /// One that uses it.
    int layer;
  };

  /// `graph` is as the Recorder has made it.
  Executable(Graph graph, const Settings& settings);

  std::vector<Buffer> buffers;
  MemoryPlan memory;
  Tensors constants;
  std::vector<View> seeds;
  /// The forward pass. Then the backward pass, or its two halves, if there is one.
  std::vector<Pass> passes;
  std::vector<Exposed> exposed;
  /// The buffers of the inputs that the forward pass changes in place.
  std::vector<int> changed_inputs;
  /// What the second half of a split backward pass needs from the passes before.
  Index deferred_bytes = 0;
};

}  // namespace millrace::compile
