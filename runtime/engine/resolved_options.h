#pragma once

#include <millrace/defaults.h>

#include "runtime/engine/placement.h"
#include "runtime/schedule/schedule.h"

namespace millrace {

/// What `Options::microbatches` stands for in a batch that is only predicted.
inline int microbatches_to_infer(const Options& options, int replicas) {
  return microbatches_for(options, 1, replicas, {replicas});
}

/// The options, checked against a plan and the hardware, with all that follows from them. The
/// engine and the planner read this, and work out no default themselves.
struct ResolvedOptions {
  /// As given, but with the plan's choice in place of the schedule "auto".
  Options options;
  Placement placement;
  /// The one that runs: `sequential` stands in for an asynchronous one on a single stage.
  const Schedule* schedule = nullptr;
  /// `schedule`, or null if the pipeline only predicts.
  const Schedule* trained_by = nullptr;
  /// Its ties follow from the cut, and are filled in by PipelineSpec.
  Topology topology{};
  int max_in_flight = 1;

  [[nodiscard]] int microbatches_for(BatchSize size) const {
    return millrace::microbatches_for(options, placement.stages(), placement.replicas, size);
  }

  /// `options.online` with its delay filled in, for batches of that many micro-batches.
  [[nodiscard]] OnlineRule online_rule(int microbatches) const;
};

/// The plan's balance may still be empty. Throws InvalidArgument for options that are out of range
/// or do not go together; the message says what would.
ResolvedOptions resolve(Options options, const Plan& plan, int layers, const Cluster& cluster);

}  // namespace millrace
