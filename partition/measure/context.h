#pragma once

#include <millrace/plan.h>

#include "partition/profile_cluster.h"

// Planning across processes. Rank 0 profiles and decides, and the others take part in what it runs.

namespace millrace {

/// For all ranks at once. Rank 0 calls `decide`, and all get what that gives or throws.
Plan plan_across_ranks(const PlannerContext& context, const Options& options,
                       c10::function_ref<Plan()> decide);

// For rank 0, inside `decide`.

/// Has the other ranks, if there are any, follow the TimedRun that this one is about to start.
void call_to_timed_run(const Plan& plan, const Options& options);
/// Between the first and the last of its processes.
LinkProfile measure_link_between_ranks(Backend& backend, const Placement& placement);

}  // namespace millrace
