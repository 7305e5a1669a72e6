#pragma once

#include <vector>

#include "partition/variants.h"
#include "runtime/model/layer.h"

namespace millrace {

/// A model and a batch, to be planned for the devices at hand.
struct Subject {
  const std::vector<Layer>& layers;
  const Batch& sample;
  Backend& backend;
};

// Both throw InvalidArgument if the model fails on the sample.

/// Runs the smallest micro-batch through the model, and says whether to use channels-last.
bool try_model(const Subject& subject, const Variant& variant);

struct Survey {
  Profile profile;
  /// One for each variant.
  std::vector<Scenario> scenarios;
  /// As in Plan.
  bool peer_copies = false;
};

/// Measures every kind of device and every link that some variant has. `thorough` adds what only
/// other schedules and micro-batch counts would need.
Survey survey(const Subject& subject, const std::vector<Variant>& variants, bool channels_last,
              bool thorough);

}  // namespace millrace
