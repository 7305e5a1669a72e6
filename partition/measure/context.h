#pragma once

#include <millrace/profile.h>

#include "runtime/engine/pipeline_spec.h"

namespace millrace {

/// A model and a batch, and the devices and ranks to measure them on. Across processes, rank 0
/// profiles and decides, and the others take part in what it runs.
struct PlannerContext {
  const std::vector<Layer>& layers;
  const Batch& sample;
  Backend& backend;
  /// Null in one process.
  ControlChannel* channel = nullptr;

  [[nodiscard]] Cluster cluster() const {
    return {backend, channel != nullptr ? &channel->world() : nullptr};
  }
};

/// All ranks call it. Rank 0 calls `decide`, and all return or throw what that does.
Plan plan_on_all_ranks(const Model& model, const Batch& sample, const Options& options,
                       c10::function_ref<Plan(const PlannerContext&)> decide);

// For rank 0, inside `decide`.

/// Has the other ranks, if there are any, join the TimedRun that this one is about to start.
void announce_timed_run(const PlannerContext& context, const Plan& plan, const Options& options);

/// Times the link between the first and the last process of the placement.
LinkProfile measure_link_between_ranks(const PlannerContext& context, const Placement& placement);

}  // namespace millrace
