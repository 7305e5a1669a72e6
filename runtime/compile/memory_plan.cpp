#include "runtime/compile/memory_plan.h"

#include <algorithm>

#include "runtime/compile/libtorch_step.h"
#include "runtime/kernels/scratch.h"

namespace millrace::compile {
namespace {

using Home = MemoryPlan::Home;
using Entry = MemoryPlan::Entry;

/// Gives out the lowest addresses that are free for a buffer's time.
class FirstFit {
 public:
  /// Nothing is placed across `border`.
  Index place(const Entry& entry, Index bytes, Index border) {
    Index offset = 0;
    const auto fit = [&] { offset = offset < border && offset + bytes > border ? border : offset; };
    fit();
    for (const Taken& other : taken_) {
      if (other.first <= entry.last && entry.first <= other.last) {
        if (offset + bytes <= other.begin) {
          break;
        }
        offset = std::max(offset, other.end);
        fit();
      }
    }
    taken_.insert(std::ranges::upper_bound(taken_, offset, {}, &Taken::begin),
                  {offset, offset + bytes, entry.first, entry.last});
    end_ = std::max(end_, offset + bytes);
    return offset;
  }

  [[nodiscard]] Index end() const { return end_; }

 private:
  struct Taken {
    Index begin;
    Index end;
    int first;
    int last;
  };

  /// By address.
  std::vector<Taken> taken_;
  Index end_ = 0;
};

void find_lifetimes(Graph& graph, std::vector<Entry>& entries) {
  for (int position = 0; position < std::ssize(graph.nodes); ++position) {
    Node& node = graph.nodes[position];
    node.for_each_view([&](const View& view) {
      Entry& entry = entries[view.buffer];
      entry.first = entry.first < 0 ? position : entry.first;
      entry.last = position;
      if (graph.role_of(view) == Role::temporary && entry.home != Home::result) {
        entry.home = node.is<Return>() || entry.home == Home::tensor ? Home::tensor : Home::arena;
      }
    });
    if (const LibtorchCall* const call = node.as<LibtorchCall>(); call && !out_variant_of(*call)) {
      for (const View& result : std::span(node.outputs).last(call->result_slots.size())) {
        entries[result.buffer].home = Home::result;
      }
    }
  }
}

}  // namespace

MemoryPlan plan_memory(Graph& graph) {
  MemoryPlan plan{.entries = std::vector<Entry>(graph.buffers.size())};
  find_lifetimes(graph, plan.entries);
  std::vector<int> pass_of;
  int passes = 0;
  for (const Node& node : graph.nodes) {
    pass_of.push_back(passes);
    passes += node.is<Return>() ? 1 : 0;
  }

  std::vector<int> by_size;
  for (int buffer = 0; buffer < std::ssize(plan.entries); ++buffer) {
    if (plan.entries[buffer].home == Home::arena) {
      by_size.push_back(buffer);
    }
  }
  std::ranges::sort(by_size, {},
                    [&](int buffer) { return std::pair(-graph.buffers[buffer].bytes, buffer); });

  // First what must be in the arena. The rest goes into its gaps where it can. Without a backward
  // pass that is everything, so that an evaluation takes the memory of an idle arena.
  FirstFit memory;
  for (const bool outlives_its_pass : {true, false}) {
    for (const int buffer : by_size) {
      Entry& entry = plan.entries[buffer];
      if ((passes == 1 || pass_of[entry.first] != pass_of[entry.last]) == outlives_its_pass) {
        constexpr Index kFloat = sizeof(float);
        const Index bytes =
            kernels::skewed(kernels::divide_up(graph.buffers[buffer].bytes, kFloat)) * kFloat;
        entry.offset = memory.place(entry, bytes, plan.arena_bytes);
        if (!outlives_its_pass && entry.offset >= plan.arena_bytes) {
          entry.home = Home::scratch;
          entry.offset -= plan.arena_bytes;
        }
      }
    }
    plan.arena_bytes = outlives_its_pass ? memory.end() : plan.arena_bytes;
  }
  plan.scratch_bytes = memory.end() - plan.arena_bytes;
  return plan;
}

}  // namespace millrace::compile
