#pragma once

#include <vector>

#include "partition/candidates.h"
#include "runtime/model/layer.h"

namespace millrace {

/// A model and a batch, to be planned for the devices at hand.
struct PlannerContext {
  const std::vector<Layer>& layers;
  const Batch& sample;
  Backend& backend;
};

// Both throw InvalidArgument if the model fails on the sample.

/// Runs the smallest micro-batch through the model, and says whether to use channels-last.
bool try_model(const PlannerContext& context, const Variant& variant);

struct ClusterProfile {
  Profile profile;
  /// One for each variant.
  std::vector<Candidate> candidates;
  /// As in Plan.
  bool peer_copies = false;
};

/// Measures every kind of device and every link that some variant has. `thorough` adds what only
/// other schedules and micro-batch counts would need.
ClusterProfile profile_cluster(const PlannerContext& context, const std::vector<Variant>& variants,
                               bool channels_last, bool thorough);

}  // namespace millrace
