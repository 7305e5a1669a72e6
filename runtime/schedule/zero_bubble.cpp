// `zero-bubble` (ZB-H1 of Qi et al., arXiv 2401.10241): 1F1B with the backward pass split. Only
// the input half (B) holds up the previous stage. Stage s puts the weight half (W) off by s
// micro-batches, into time that 1F1B leaves idle, and holds no more than 1F1B's first stage does.
//
//   stage 0   F0 F1 .  B0 W0 F2 B1 W1 F3 B2 W2 B3 W3
//   stage 1   .  F0 B0 F1 B1 W0 F2 B2 W1 F3 B3 W2 W3

#include <algorithm>

#include "runtime/schedule/flush.h"
#include "runtime/schedule/schedule.h"

namespace millrace {
namespace {

Program zero_bubble_order(const Topology& topology, int stage, std::int64_t batch,
                          int microbatches) {
  Program program;
  int forwards = 0;
  int inputs = 0;
  int weights = 0;
  const auto forward = [&] {
    program.push_back(forward_action(topology, {stage, batch, forwards++}));
  };
  const auto weight_half = [&] {
    program.push_back({.op = Op::backward_weights, .work = {stage, batch, weights++}});
  };
  const auto backward = [&] {
    program.push_back(backward_action(topology, {stage, batch, inputs++}, Op::backward_input));
    if (inputs - weights > stage) {
      weight_half();
    }
  };

  while (forwards < std::min(topology.stages - 1 - stage, microbatches)) {
    forward();
  }
  while (forwards < microbatches) {
    forward();
    backward();
  }
  while (inputs < microbatches) {
    backward();
  }
  while (weights < microbatches) {
    weight_half();
  }
  return program;
}

int zero_bubble_activations(const Topology& topology, int /*stage*/, int microbatches) {
  return std::min(topology.stages, microbatches);
}

}  // namespace

constinit const Schedule kZeroBubble{.name = "zero-bubble",
                                     .splits_backward = true,
                                     .train = flushing<zero_bubble_order>,
                                     .activations = zero_bubble_activations};

}  // namespace millrace
