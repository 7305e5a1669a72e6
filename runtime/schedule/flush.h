#pragma once

#include <algorithm>
#include <cstdint>

#include "runtime/schedule/action.h"
#include "runtime/schedule/history.h"

namespace millrace {

/// Of an action other than an exchange, in forward passes.
inline double typical_duration(const Action& action) { return action.op == Op::backward ? 2 : 1; }

/// Adds the exchanges to a round that has none and consumes all that it produces.
///
/// All stages order their exchanges by one clock, that of a simulated run. The earliest exchange
/// that is still open therefore has both ends waiting for it, and no link needs a buffer.
Round with_exchanges(const Topology& topology, const Round& round);

/// The order of one stage's forward and backward passes for a batch.
using Passes = Program (*)(const Topology&, int stage, std::int64_t batch, int microbatches);

/// The round of an exact schedule: the passes, the sum over the replicas, the steps for tied
/// weights and clipping, the update, and all exchanges.
Round flush(Passes passes, const Topology& topology, std::int64_t batch, int microbatches);

/// `flush` as a Schedule's `train`.
template <Passes passes>
Round flushing(const Topology& topology, const History& history) {
  return flush(passes, topology, history.batch(), history.microbatches());
}

/// A Schedule's `activations`, counted from passes that are split.
template <Passes passes>
int peak_activations(const Topology& topology, int stage, int microbatches) {
  // By then the steady state has begun.
  const int enough = std::min(microbatches, (2 * topology.chunks()) + 4);
  int held = 0;
  int peak = 0;
  for (const Action& action : passes(topology, stage, 0, enough)) {
    held += (action.op == Op::forward ? 1 : 0) - (action.op == Op::backward_weights ? 1 : 0);
    peak = std::max(peak, held);
  }
  return peak;
}

}  // namespace millrace
