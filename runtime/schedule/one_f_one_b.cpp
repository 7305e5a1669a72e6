// `1f1b` (Narayanan et al., arXiv 2006.09503): after a warm-up, each forward pass is followed by a
// backward one, so memory does not grow with the number of micro-batches.
//
//   stage 0   F0 F1 .  B0 F2 B1 F3 B2 .  B3
//   stage 1   .  F0 B0 F1 B1 F2 B2 F3 B3
//
// On one stage this is a plain loop, which is all that `sequential` is.

#include <algorithm>

#include "runtime/schedule/flush.h"
#include "runtime/schedule/schedule.h"

namespace millrace {
namespace {

Program one_f_one_b_order(const Topology& topology, int stage, std::int64_t batch,
                          int microbatches) {
  Program program;
  const int warm_up = std::min(topology.stages - 1 - stage, microbatches);
  int forwards = 0;
  int backwards = 0;
  while (forwards < warm_up) {
    program.push_back(forward_action(topology, {stage, batch, forwards++}));
  }
  while (forwards < microbatches) {
    program.push_back(forward_action(topology, {stage, batch, forwards++}));
    program.push_back(backward_action(topology, {stage, batch, backwards++}));
  }
  while (backwards < microbatches) {
    program.push_back(backward_action(topology, {stage, batch, backwards++}));
  }
  return program;
}

int one_f_one_b_activations(const Topology& topology, int stage, int microbatches) {
  return std::min(topology.stages - stage, microbatches);
}

}  // namespace

constinit const Schedule kOneFOneB{
    .name = "1f1b", .train = flushing<one_f_one_b_order>, .activations = one_f_one_b_activations};
constinit const Schedule kSequential{.name = "sequential",
                                     .train = flushing<one_f_one_b_order>,
                                     .activations = one_f_one_b_activations};

}  // namespace millrace
