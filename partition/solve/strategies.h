#pragma once

#include <string_view>
#include <vector>

#include "partition/solve/candidate.h"

namespace millrace {

struct NamedCut {
  std::string_view strategy;
  std::vector<int> balance;
};

/// The cuts that other runtimes make, for comparison: "equal layers", "equal parameters" and
/// "forward time". Each is the best by its own measure. The candidate must allow some cut.
std::vector<NamedCut> simple_cuts(const Profile& profile, const Candidate& candidate);

}  // namespace millrace
