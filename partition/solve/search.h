#pragma once

#include <span>
#include <vector>

#include "partition/solve/cost_model.h"
#include "partition/solve/solver.h"

namespace millrace {

struct CandidateCut {
  /// Its place in the list that was searched.
  int candidate = 0;
  std::vector<int> balance{};
  CostEstimate estimate{};
};

/// A chunk costs its stage's time or its link's, whichever is longer, since the two overlap. One
/// that is over its share of the stage's memory is impossible. The arguments must outlive it.
CutProblem time_problem(const Profile& profile, const Candidate& candidate,
                        const CostModel& cost_model);

/// The cut that comes closest to fitting in memory, or stays furthest below the limits. Empty if
/// the layers do not make that many chunks.
std::vector<int> leanest_cut(const Profile& profile, const Candidate& candidate);

/// The fastest cuts that fit, fastest first.
///
/// The solver gives the cut with the least bottleneck, and those that trade some of that for
/// smaller transfers. The simulator ranks them, with their neighbours, under the real schedule.
std::vector<CandidateCut> best_cuts(const Profile& profile, const Candidate& candidate);

/// The same for several candidates, which are listed from the simplest on. Of those with one number
/// of stages and replicas it keeps one: the earliest, unless another is clearly faster.
std::vector<CandidateCut> best_cuts(const Profile& profile, std::span<const Candidate> candidates);

}  // namespace millrace
