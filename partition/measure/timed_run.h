#pragma once

#include "partition/measure/context.h"
#include "partition/measure/dry_run.h"
#include "runtime/engine/engine.h"

namespace millrace {

/// A real pipeline that runs the sample again and again, on a copy of the model's state and at a
/// learning rate of 0. The model is off limits while it lives, and as it was afterwards.
class TimedRun {
 public:
  TimedRun(const PlannerContext& context, const Plan& plan, const Options& options);

  /// Warms up, and returns the means over that many steps of the steady state, or over as many as
  /// fit in a trace. Call it only once.
  Timing time(int steps);

  /// See `measure_peak_memory`. It does not rely on the profile's way of counting, and so can check
  /// it. On the CPU a stage has its weights and what its thread allocates, and the first also the
  /// pushed batches. On a GPU it has its weights and the rise of the allocator's peak.
  std::vector<std::optional<double>> peak_memory();

  [[nodiscard]] std::string trace() { return engine_.trace().to_json(); }

 private:
  const Batch& sample_;
  Backend& backend_;
  ScratchState state_;
  Engine engine_;
  /// The micro-batches of one replica.
  int microbatches_;
  int warm_up_;
};

/// The options that a TimedRun runs under.
Options for_timed_run(Options options);

/// The steps that a TimedRun takes before its steady state.
int warm_up_steps(const Schedule& schedule, const Topology& topology, int microbatches_each);

}  // namespace millrace
