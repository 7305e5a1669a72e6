// `v-half` (Qi et al., arXiv 2405.15362): the chunks of `zbv`, at about half its activations, for
// some bubble.
//
// One micro-batch gets a timetable in which a pass takes one slot, and each further one follows six
// slots later, as a stage has six passes for each. The shorter the timetable, the fewer
// micro-batches a stage holds. Only the order that results is kept, so no slot stays empty.

#include <algorithm>
#include <array>
#include <map>
#include <optional>

#include "runtime/schedule/flush.h"
#include "runtime/schedule/schedule.h"

namespace millrace {
namespace {

constexpr int kPeriod = 6;

/// The slots of a stage's passes: forward down and up, the input halves up and down, and the weight
/// halves up and down.
using Slots = std::array<int, kPeriod>;
/// The slots that pass at the three turns of a micro-batch's way.
using Turns = std::array<int, 3>;

/// Nothing if two of the passes would ever meet in one slot.
std::optional<Slots> slots_of(int stage, int stages, const Turns& turns) {
  // Away from the first stage, a micro-batch takes two slots a stage; towards it, one.
  const int last = stages - 1;
  const int up = (2 * last) + turns[0];
  const int back = up + last + turns[1];
  const int home = back + (2 * last) + turns[2];
  Slots slots{2 * stage, up + last - stage, back + (2 * stage), home + last - stage};
  std::array<bool, kPeriod> is_taken{};
  for (int pass = 0; pass < kPeriod; ++pass) {
    if (pass >= 4) {
      for (slots[pass] = slots[pass - 2] + 1; is_taken[slots[pass] % kPeriod]; ++slots[pass]) {
      }
    }
    if (std::exchange(is_taken[slots[pass] % kPeriod], true)) {
      return std::nullopt;
    }
  }
  return slots;
}

/// The shortest that suit all stages.
Turns turns_for(int stages) {
  for (int total = 3;; ++total) {
    for (int first = 1; first < total; ++first) {
      for (int second = 1; first + second < total; ++second) {
        const Turns turns{first, second, total - first - second};
        // From stage to stage the passes shift by 3 against each other, so two stand for all.
        if (slots_of(0, stages, turns) && slots_of(std::min(1, stages - 1), stages, turns)) {
          return turns;
        }
      }
    }
  }
}

Program v_half_order(const Topology& topology, int stage, std::int64_t batch, int microbatches) {
  const Slots slots = slots_of(stage, topology.stages, turns_for(topology.stages)).value();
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
