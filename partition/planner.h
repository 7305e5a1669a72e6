#pragma once

#include <millrace/plan.h>

#include "partition/profile_cluster.h"

namespace millrace {

/// A plan, and what it rests on.
struct Planning {
  Plan plan{};
  /// Those asked for, without any "auto".
  Options options{};
  /// Corrected by the timed runs, if there were any.
  Profile profile{};
  Candidate candidate{};
  CostEstimate estimate{};
  /// The step time that the layers' own times alone predict for this plan.
  double profiled_step_seconds = 0;
  int timed_runs = 0;
};

enum class Purpose : std::uint8_t {
  /// Measures only what the choice needs. If there is no choice, only the plan is filled in.
  plan,
  /// Always measures, and enough to plan from the profile for other schedules and hardware.
  report,
};

/// What `balance()` does. Across processes, only inside `plan_across_ranks`.
Planning plan_model(const PlannerContext& context, const Options& options, Purpose purpose);

/// Hardware that is not here. Every stage has a device of its own.
struct ClusterSpec {
  /// Kinds of the profile, by the device that they were measured on. Neighbours get the same one if
  /// there are too few. Empty: the first.
  std::vector<std::string> devices{};
  /// Either one replaces that of the profile's slowest link, and makes the links copy.
  std::optional<double> link_latency{};
  std::optional<double> link_bandwidth{};
  /// 0: the profile's.
  int batch_size = 0;
  /// For `auto_stages` and `auto_replicas` to share out. 0: as many as are listed, or else 64.
  int device_count = 0;
};

/// Plans from a profile alone, and runs nothing. The plan names no devices.
Planning plan_from_profile(const Profile& profile, Options options, const ClusterSpec& cluster);

}  // namespace millrace
