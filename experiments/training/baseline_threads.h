#pragma once

#include "experiments/training/experiment.h"
#include "experiments/training/planning.h"

namespace millrace::experiments {

/// The number of threads with which a job of one CPU stage is fastest, by short timed runs. A
/// resumed job keeps its number, and with it the last bits of its result.
int fastest_thread_count(const Experiment& experiment, const Job& job);

}  // namespace millrace::experiments
