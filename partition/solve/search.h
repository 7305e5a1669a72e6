#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "partition/solve/candidate.h"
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

struct NamedCut {
  std::string_view strategy;
  std::vector<int> balance;
};

/// The cuts that other runtimes make, for comparison: "equal layers", "equal parameters" and
/// "forward time". Each is the best by its own measure. The candidate must allow some cut.
std::vector<NamedCut> simple_cuts(const Profile& profile, const Candidate& candidate);

}  // namespace millrace
