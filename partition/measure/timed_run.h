#pragma once

#include <memory>
#include <vector>

#include "partition/measure/scratch_state.h"
#include "partition/solve/calibration.h"
#include "runtime/engine/engine.h"

namespace millrace {

/// A real pipeline that runs one batch again and again, on a copy of the model's state and at a
/// learning rate of 0. The model is off limits while it lives, and as it was afterwards.
class TimedRun {
 public:
  TimedRun(const std::vector<Layer>& layers, const Batch& sample, const Plan& plan,
           const Options& options, Backend& backend);

  /// Warms up, and gives the means over that many steps of the steady state. Call it only once.
  Timing time(int steps);
  /// The steps before the steady state.
  [[nodiscard]] int warm_up() const { return warm_up_; }

  void push() { engine_.push(sample_.input, sample_.target); }
  Engine& engine() { return engine_; }

 private:
  const Batch& sample_;
  ScratchState state_;
  Engine engine_;
  /// A replica's.
  int microbatches_;
  int warm_up_;
};

Options for_timed_run(Options options);

/// The steps that a timed run takes before its steady state.
int warm_up_steps(const Schedule& schedule, const Topology& topology, int microbatches_each);

}  // namespace millrace
