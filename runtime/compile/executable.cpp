#include "runtime/compile/executable.h"

#include <algorithm>

#include "runtime/compile/fusion.h"
#include "runtime/compile/lowering.h"
#include "runtime/compile/rewrites.h"
#include "runtime/compile/steps.h"

namespace millrace::compile {
namespace {

void optimize(Graph& graph, const Executable::Settings& settings) {
  const bool has_backward = graph.end_of_forward() + 1 < std::ssize(graph.nodes);
  if (settings.channels_last) {
    keep_gradients_channels_last(graph);
  }
  lower(graph);
  undo_in_place(graph);
  remove_needless_nodes(graph);
  if (has_backward) {
    // First, because it leaves the forward pass's results with fewer readers.
    fuse_activation_gradients(graph);
    fuse_accumulation(graph);
  }
  fuse_epilogues(graph);
  remove_needless_nodes(graph);
  if (has_backward && settings.splits_backward) {
    split_backward(graph);
  }
  redo_in_place(graph);
}

/// Not counting the layers' state.
Index bytes_alive_after(int position, const Graph& graph, const MemoryPlan& memory) {
  Index bytes = 0;
  for (std::size_t i = 0; i < graph.buffers.size(); ++i) {
    const Role role = graph.buffers[i].role;
    const bool exists = role == Role::input || role == Role::seed ||
                        (role == Role::temporary && memory.entries[i].first <= position);
    bytes += exists && memory.entries[i].last > position ? graph.buffers[i].bytes : 0;
  }
  return bytes;
}

/// Works out, node by node, the seeds that each buffer depends on.
class SeedTracker {
 public:
  explicit SeedTracker(const Graph& graph) : graph_(graph) {
    for (const Buffer& buffer : graph.buffers) {
      by_buffer_.push_back(buffer.role == Role::seed ? Executable::bit_of(buffer.index) : 0);
    }
  }

  [[nodiscard]] Executable::Seeds of(const View& view) const {
    return view ? by_buffer_[view.buffer] : 0;
  }

  void follow(const Node& node, Executable::Instruction& instruction) {
    Executable::Seeds seeds = 0;
    for (const View& input : node.inputs) {
      seeds |= of(input);
    }
    instruction.seeds = seeds;
    for (const View& output : node.outputs) {
      if (output && graph_.role_of(output) != Role::gradient) {
        const bool is_whole = graph_.covers(output) && graph_.role_of(output) == Role::temporary;
        by_buffer_[output.buffer] = is_whole ? seeds : by_buffer_[output.buffer] | seeds;
        instruction.seeds = is_whole ? instruction.seeds : 0;
        instruction.cleared.push_back(output.buffer);
      }
    }
  }

 private:
  const Graph& graph_;
  std::vector<Executable::Seeds> by_buffer_;
};

}  // namespace

Executable::Executable(Graph graph, const Settings& settings) {
  optimize(graph, settings);
  memory = plan_memory(graph);

  using Home = MemoryPlan::Home;
  const Uses uses(graph);
  const int end_of_forward = graph.end_of_forward();
  std::vector<Instruction> instructions(graph.nodes.size());
  for (int buffer = 0; buffer < std::ssize(graph.buffers); ++buffer) {
    const auto [home, offset, first, last] = memory.entries[buffer];
    const Role role = graph.buffers[buffer].role;
    if (home == Home::tensor) {
      instructions[first].allocated.push_back(buffer);
    }
    if (home == Home::tensor || home == Home::result || role == Role::input) {
      instructions[std::max(last, 0)].released.push_back(buffer);
    }
    if (role == Role::input && !uses.writers[buffer].empty()) {
      changed_inputs.push_back(buffer);
    }
    const bool leaves_forward = std::ranges::count(uses.readers[buffer], end_of_forward) > 0;
    if (last > end_of_forward &&
        (role == Role::input || (role == Role::temporary && leaves_forward))) {
      const std::vector<int>& writers = uses.writers[buffer];
      exposed.push_back({buffer, graph.nodes[writers.empty() ? first : writers.back()].layer});
    }
  }

  SeedTracker tracker(graph);
  Pass pass;
  for (std::size_t position = 0; position < graph.nodes.size(); ++position) {
    Node& node = graph.nodes[position];
    Instruction& instruction = instructions[position];
    if (node.is<Return>()) {
      if (passes.size() == 1) {
        deferred_bytes = bytes_alive_after(static_cast<int>(position), graph, memory);
      }
      pass.results = node.inputs;
      for (const View& result : node.inputs) {
        pass.seeds_of_results.push_back(tracker.of(result));
      }
      pass.released = instruction.released;
      // An empty result may have had no node.
      pass.instructions.push_back({.step = [](Frame&) {}, .allocated = instruction.allocated});
      passes.push_back(std::exchange(pass, {}));
    } else {
      instruction.step = step_for(node);
      instruction.layer = node.layer;
      instruction.draws = node.is<LibtorchCall>() && node.as<LibtorchCall>()->draws;
      tracker.follow(node, instruction);
      pass.instructions.push_back(std::move(instruction));
    }
  }
  buffers = std::move(graph.buffers);
  seeds = std::move(graph.seeds);
  constants = std::move(graph.constants);
}

}  // namespace millrace::compile
