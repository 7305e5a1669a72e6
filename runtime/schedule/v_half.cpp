// `v-half` (Qi et al., arXiv 2405.15362): the chunks of `zbv`, at about half its activations, for
// some bubble.
//
// One micro-batch gets a timetable in which a pass takes one slot, and each further one follows six
// slots later, as a stage has six passes for each. The shorter the timetable, the fewer
// micro-batches a stage holds. Only the order that results is kept, so no slot stays empty.

#include <array>
#include <map>

#include "runtime/schedule/flush.h"
#include "runtime/schedule/schedule.h"

namespace millrace {
namespace {

constexpr int kPeriod = 6;

/// The slots of a stage's passes: forward down and up, the input halves up and down, and the weight
/// halves up and down.
using Slots = std::array<int, kPeriod>;

Slots slots_of(int stage, int stages) {
  // The slots that pass at the three turns of a micro-batch's way. With these, no two passes ever
  // meet in one slot, and a stage holds the fewest micro-batches.
  const auto turns = stages % 2 == 0 ? std::array{1, 4, 2} : std::array{1, 1, 2};
  // Away from the first stage, a micro-batch takes two slots a stage; towards it, one.
  const int last = stages - 1;
  const int up = (2 * last) + turns[0];
  const int back = up + last + turns[1];
  const int home = back + (2 * last) + turns[2];
  Slots slots{2 * stage, up + last - stage, back + (2 * stage), home + last - stage};
  std::array<bool, kPeriod> is_taken{};
  for (int pass = 0; pass < kPeriod; ++pass) {
    // A weight half takes the first free slot after its input half.
    slots[pass] = pass < 4 ? slots[pass] : slots[pass - 2];
    while (is_taken[slots[pass] % kPeriod]) {
      ++slots[pass];
    }
    is_taken[slots[pass] % kPeriod] = true;
  }
  return slots;
}

Program v_half_order(const Topology& topology, int stage, std::int64_t batch, int microbatches) {
  const Slots slots = slots_of(stage, topology.stages);
  const int up = topology.chunks() - 1 - stage;
  const std::array chunks{stage, up, up, stage, up, stage};
  constexpr std::array kOps{Op::forward, Op::backward_input, Op::backward_weights};
  std::map<int, Action> by_slot;
  for (int microbatch = 0; microbatch < microbatches; ++microbatch) {
    for (int pass = 0; pass < kPeriod; ++pass) {
      by_slot[slots[pass] + (kPeriod * microbatch)] =
          split_pass(topology, {chunks[pass], batch, microbatch}, kOps[pass / 2]);
    }
  }
  Program program;
  for (auto& [slot, action] : by_slot) {
    program.push_back(std::move(action));
  }
  return program;
}

}  // namespace

constinit const Schedule kVHalf{.name = "v-half",
                                .splits_backward = true,
                                .v_shaped = true,
                                .train = flushing<v_half_order>,
                                .activations = peak_activations<v_half_order>};

}  // namespace millrace
