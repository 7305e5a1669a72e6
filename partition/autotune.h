#pragma once

#include <vector>

#include "partition/profile_cluster.h"

namespace millrace {

struct AutotuneResult {
  Profile profile;
  CandidateCut winner;
  int timed_runs = 0;
};

/// Times the best few cuts in turns, for a few seconds at most, and gives the fastest.
/// Each timed run corrects the profile, which may bring up a better cut to try next. The winner's
/// estimate includes what the timed runs lost to jitter.
///
/// Throws InvalidArgument if every cut that it tries fails.
AutotuneResult autotune(const PlannerContext& context, const std::vector<ResolvedOptions>& choices,
                        const ClusterProfile& cluster_profile,
                        const std::vector<CandidateCut>& cuts);

}  // namespace millrace
