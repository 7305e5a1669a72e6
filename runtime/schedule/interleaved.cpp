// `interleaved` (Narayanan et al., arXiv 2104.04473): 1F1B with several chunks a stage. Each takes
// a group of as many micro-batches as there are stages before the next chunk has its turn. With
// two chunks (capitals for the first), the order is
//
//   stage 0   F0 F1 f0 f1 F2 b0 F3 b1 f2 B0 f3 B1 b2 b3 B2 B3
//   stage 1   F0 F1 f0 b0 f1 b1 F2 B0 F3 B1 f2 b2 f3 b3 B2 B3

#include <algorithm>

#include "runtime/schedule/flush.h"
#include "runtime/schedule/schedule.h"

namespace millrace {
namespace {

int warm_up_passes(const Topology& topology, int stage) {
  return 2 * (topology.stages - 1 - stage) + (topology.chunks_per_stage - 1) * topology.stages;
}

Program interleaved_order(const Topology& topology, int stage, std::int64_t batch,
                          int microbatches) {
  const int stages = topology.stages;
  // The order only works for whole groups. Leaving passes out of it cannot make another wait, so
  // a short last group is planned whole and its missing micro-batches are skipped.
  const int groups = (microbatches + stages - 1) / stages;
  const int passes = groups * topology.chunks();

  Program program;
  const auto add = [&](Op op, int pass) {
    const int microbatch = pass / topology.chunks() * stages + pass % stages;
    const int turn = pass % topology.chunks() / stages;
    if (microbatch >= microbatches) {
      return;
    }
    if (op == Op::forward) {
      program.push_back(forward_action(topology, {turn * stages + stage, batch, microbatch}));
    } else {
      const int chunk = (topology.chunks_per_stage - 1 - turn) * stages + stage;
      program.push_back(backward_action(topology, {chunk, batch, microbatch}));
    }
  };

  const int warm_up = std::min(warm_up_passes(topology, stage), passes);
  int forwards = 0;
  int backwards = 0;
  while (forwards < warm_up) {
    add(Op::forward, forwards++);
  }
  while (forwards < passes) {
    add(Op::forward, forwards++);
    add(Op::backward, backwards++);
  }
  while (backwards < passes) {
    add(Op::backward, backwards++);
  }
  return program;
}

int interleaved_activations(const Topology& topology, int stage, int microbatches) {
  return std::min(warm_up_passes(topology, stage) + 1, microbatches * topology.chunks_per_stage);
}

}  // namespace

constinit const Schedule kInterleaved{.name = "interleaved",
                                      .train = flushing<interleaved_order>,
                                      .activations = interleaved_activations};

}  // namespace millrace
