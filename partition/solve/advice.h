#pragma once

#include <span>
#include <string>

#include "partition/solve/search.h"

// What the planner can only suggest, because it is the user's to decide.

namespace millrace {

/// For candidates that gave no cut. Throws DoesNotFit, which says by how much and what would
/// help, or InvalidArgument if the layers do not make enough chunks.
[[noreturn]] void refuse_candidates(const Profile& profile, std::span<const Candidate> candidates);

/// A number of micro-batches with which the cut would be at least 5% faster, or 0.
int advise_microbatches(const Profile& profile, const Candidate& candidate,
                        const std::vector<int>& balance);

}  // namespace millrace
