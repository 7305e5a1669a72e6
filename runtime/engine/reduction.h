#pragma once

#include <deque>

#include "runtime/engine/chunk.h"
#include "runtime/engine/router.h"

namespace millrace {

/// `Op::reduce`, on a worker's thread and stream: gives its chunks the sum of all replicas'
/// gradients. A weight gets a gradient if any replica has one for it, and if one replica skips a
/// batch, all do.
///
/// Replicas that each have a GPU of one process all-reduce with NCCL. Otherwise the first of a
/// stage's replicas in a process adds up those there, and takes part in the one all-reduce between
/// the processes.
void reduce_gradients(const Placement& placement, int worker, std::deque<Chunk>& chunks,
                      Router& router, Stream& stream);

}  // namespace millrace
