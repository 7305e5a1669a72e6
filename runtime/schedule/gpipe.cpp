// `gpipe` (Huang et al., arXiv 1811.06965): all micro-batches forward, then all backward.
//
//   stage 0   F0 F1 F2 F3 .  .  B0 B1 B2 B3
//   stage 1   .  F0 F1 F2 F3 B0 B1 B2 B3

#include "runtime/schedule/flush.h"
#include "runtime/schedule/schedule.h"

namespace millrace {
namespace {

Program gpipe_order(const Topology& topology, int stage, std::int64_t batch, int microbatches) {
  Program program;
  for (int microbatch = 0; microbatch < microbatches; ++microbatch) {
    program.push_back(forward_action(topology, {stage, batch, microbatch}));
  }
  for (int microbatch = 0; microbatch < microbatches; ++microbatch) {
    program.push_back(backward_action(topology, {stage, batch, microbatch}));
  }
  return program;
}

}  // namespace

constinit const Schedule kGPipe{
    .name = "gpipe",
    .train = flushing<gpipe_order>,
    .activations = [](const Topology&, int, int microbatches) { return microbatches; },
};

}  // namespace millrace
