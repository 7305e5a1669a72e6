#pragma once

#include <millrace/plan.h>

#include "partition/survey.h"

// Planning across processes. Rank 0 profiles and decides, and the others take part in what it runs.

namespace millrace {

/// For all ranks at once. Rank 0 calls `decide`, and all get what that gives or throws.
Plan plan_in_council(const Subject& subject, const Options& options,
                     c10::function_ref<Plan()> decide);

// For rank 0, inside `decide`.

/// Has the other ranks, if there are any, follow the Rehearsal that this one is about to start.
void call_to_rehearsal(const Plan& plan, const Options& options);
/// Between the first and the last of its processes.
LinkProfile measure_link_between_ranks(Backend& backend, const Setup& setup);

}  // namespace millrace
