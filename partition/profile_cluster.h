#pragma once

#include <vector>

#include "partition/candidates.h"
#include "partition/measure/context.h"

namespace millrace {

/// Throws InvalidArgument with `what` and the failure's message; DoesNotFit if memory ran out.
[[noreturn]] void refuse_model(const std::string& what, const std::exception_ptr& failure);

// The next two functions call that if the model fails on the sample.

/// Runs the smallest micro-batch through the model, and says whether to use channels-last.
bool try_model(const PlannerContext& context, const ResolvedOptions& choice);

struct ClusterProfile {
  Profile profile;
  /// One for each choice.
  std::vector<Candidate> candidates;
  /// As in Plan.
  bool peer_copies = false;
};

/// Measures every kind of device and every link that some choice has. `thorough` adds what only
/// other schedules and micro-batch counts would need.
ClusterProfile profile_cluster(const PlannerContext& context,
                               const std::vector<ResolvedOptions>& choices, bool channels_last,
                               bool thorough);

}  // namespace millrace
