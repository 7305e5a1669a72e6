// `zbv` (ZB-V of Qi et al., arXiv 2401.10241): each stage has one chunk on the way down and one on
// the way back up, and the backward pass is split. That leaves next to no bubble, at the memory of
// 1F1B's first stage. With capitals for the way down, the order is
//
//   stage 0   F0 F1 F2 f0 b0 w0 f1 b1 w1 F3 B0 W0 f2 b2 w2 B1 W1 f3 b3 w3 B2 W2 B3 W3
//   stage 1   F0 f0 F1 f1 b0 w0 F2 B0 W0 f2 b1 w1 F3 B1 W1 f3 b2 w2 B2 b3 B3 W2 w3 W3

#include <algorithm>
#include <map>

#include "runtime/schedule/flush.h"
#include "runtime/schedule/schedule.h"

namespace millrace {
namespace {

Program zbv_order(const Topology& topology, int stage, std::int64_t batch, int microbatches) {
  const int stages = topology.stages;
  const int down = stage;
  const int up = topology.chunks() - 1 - stage;
  // The order needs this many. Leaving passes out of it cannot make another wait.
  const int planned = std::max(microbatches, (2 * stages) - 1);
  Program program;
  std::map<std::pair<Op, int>, int> done;
  const auto repeat = [&](int times, std::initializer_list<std::pair<Op, int>> passes) {
    for (int turn = 0; turn < times; ++turn) {
      for (const auto& [op, chunk] : passes) {
        if (const int microbatch = done[{op, chunk}]++; microbatch < microbatches) {
          program.push_back(split_pass(topology, {chunk, batch, microbatch}, op));
        }
      }
    }
  };
  constexpr Op kF = Op::forward;
  constexpr Op kB = Op::backward_input;
  constexpr Op kW = Op::backward_weights;

  repeat((2 * (stages - stage)) - 1, {{kF, down}});
  repeat(stage, {{kF, up}, {kF, down}});
  repeat(stages - stage, {{kF, up}, {kB, up}, {kW, up}});
  repeat(planned - stages, {{kF, down}, {kB, down}, {kW, down}, {kF, up}, {kB, up}, {kW, up}});
  // Now the weight halves give way to what the other stages wait for.
  repeat(stage, {{kB, down}, {kB, up}});
  repeat(stages - stage, {{kB, down}, {kW, down}});
  repeat(stage, {{kW, up}, {kW, down}});
  return program;
}

}  // namespace

constinit const Schedule kZbv{.name = "zbv",
                              .splits_backward = true,
                              .v_shaped = true,
                              .train = flushing<zbv_order>,
                              .activations = peak_activations<zbv_order>};

}  // namespace millrace
