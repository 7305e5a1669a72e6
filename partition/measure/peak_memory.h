#pragma once

#include <optional>
#include <vector>

#include "partition/measure/timed_run.h"

namespace millrace {

/// The most bytes that each stage's tensors hold over a fresh timed run's first steps. It does not
/// rely on the profile's way of counting, and so can check it.
///
/// On the CPU a stage has its weights and what its thread allocates, and the first also the pushed
/// batches. On a GPU it has its weights and the rise of the allocator's peak, or nothing if stages
/// share the GPU. Uses a WatchedAllocator.
std::vector<std::optional<double>> measure_peak_memory(TimedRun& timed_run, Backend& backend);

}  // namespace millrace
