#pragma once

#include <span>
#include <vector>

#include "partition/solve/search.h"

namespace millrace {

struct TimedCut {
  CandidateCut cut;
  Timing timing;
};

/// The profile with each layer's times scaled towards what its chunk took in the runs.
///
/// Alone, a layer finds its caches warm and the memory bus free. Among its neighbours and beside
/// the other stages it does not. Runs whose stages had to queue for a device are left out.
Profile calibrate(Profile profile, std::span<const Candidate> candidates,
                  std::span<const TimedCut> runs);

}  // namespace millrace
