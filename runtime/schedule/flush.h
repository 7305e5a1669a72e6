#pragma once

#include <cstdint>

#include "runtime/schedule/history.h"

namespace millrace {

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

}  // namespace millrace
