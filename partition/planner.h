#pragma once

#include "partition/profile_cluster.h"

namespace millrace {

enum class Purpose : std::uint8_t {
  /// For `balance()`: measures only what the choice needs. If there is no choice, only the plan is
  /// filled in.
  plan,
  /// For `profile_and_plan()`.
  report,
};

/// Rank 0's part of both.
PlanReport plan_model(const PlannerContext& context, const Options& options, Purpose purpose);

}  // namespace millrace
