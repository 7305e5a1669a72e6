#pragma once

#include <millrace/options.h>
#include <millrace/plan.h>

#include "runtime/engine/placement.h"
#include "runtime/schedule/schedule.h"

namespace millrace {

inline constexpr std::string_view kAutoSchedule = "auto";

/// What `Options::chunks` stands for when there is no plan yet.
int default_chunks(const Options& options);

struct BatchSize {
  std::int64_t rows = 0;
  /// More than 1 in a batch of token sequences that has a label for each token.
  std::int64_t samples_per_row = 1;
};

/// What `Options::microbatches` stands for in a training batch of that size.
int microbatches_for(const Options& options, int stages, int replicas, BatchSize size);

/// The same in a batch that is only predicted.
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
  /// The same, but null without a loss.
  const Schedule* trained_by = nullptr;
  /// Its ties follow from the cut, and are filled in by PipelineSpec.
  Topology topology{};
  int max_in_flight = 1;

  [[nodiscard]] int microbatches_for(BatchSize size) const {
    return millrace::microbatches_for(options, placement.stages(), placement.replicas, size);
  }
};

/// The plan's balance may still be empty. Throws InvalidArgument for options that are out of range
/// or do not go together; the message says what would.
ResolvedOptions resolve(Options options, const Plan& plan, int layers, const Cluster& cluster);

}  // namespace millrace
