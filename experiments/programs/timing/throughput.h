#pragma once

#include <millrace/pipeline.h>

#include <cstdint>

#include "experiments/programs/timing/workload.h"

namespace millrace::experiments {

struct Throughput {
  std::int64_t steps = 0;
  double samples_per_second = 0;
  // From the moment that a push is accepted until its result has been popped.
  double median_latency = 0;
  double p99_latency = 0;
};

/// Pushes as fast as the pipeline takes it, and measures about `seconds` of the steady state.
/// Leaves the pipeline drained. The pipeline must keep its results.
Throughput measure_throughput(Pipeline& pipeline, const Workload& workload, double seconds);

}  // namespace millrace::experiments
