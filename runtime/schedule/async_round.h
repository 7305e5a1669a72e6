#pragma once

#include <functional>
#include <vector>

#include "runtime/schedule/history.h"

namespace millrace {

/// The asynchronous schedules share one pattern of transfers. In each tick, a stage
///
///   1. receives the tick's activation, and sends the gradient that it made in the tick before;
///   2. runs the tick's micro-batch forward;
///   3. sends its activation, and receives the gradient that the next stage made in the tick
///      before;
///   4. learns, in the schedule's own way.
///
/// A gradient waits a tick for the activation that crosses it. Sent at once, it would hold up
/// the next activation on a link that buffers nothing.
struct TickSteps {
  /// What a stage made for the previous one in the tick before.
  std::function<std::vector<MessageId>(int stage)> upstream;
  /// Step 4.
  std::function<void(int stage, Program&)> learn;
};

/// Adds one tick to `round`.
inline void add_tick(Round& round, const Topology& topology, const Tick& tick,
                     const TickSteps& steps) {
  for (int stage = 0; stage < topology.stages; ++stage) {
    std::vector<MessageId> downstream;
    if (tick.has_input) {
      downstream = round[stage]
                       .emplace_back(forward_action(topology, {stage, tick.batch, tick.microbatch}))
                       .out;
    }
    if (!topology.is_last(stage)) {
      add_exchange(round, stage, stage + 1, downstream, steps.upstream(stage + 1));
    }
    steps.learn(stage, round[stage]);
  }
}

}  // namespace millrace
