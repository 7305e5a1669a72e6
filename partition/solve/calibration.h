#pragma once

#include <span>
#include <vector>

#include "partition/solve/search.h"

namespace millrace {

/// What a cut took when it ran.
struct Timing {
  double step_seconds = 0;
  std::vector<ChunkSeconds> chunks{};
};

struct TimedCandidateCut {
  CandidateCut cut;
  Timing timing;
};

/// The profile with each layer's times scaled towards what its chunk took in the runs.
///
/// Alone, a layer finds its caches warm and the memory bus free. Among its neighbours and beside
/// the other stages it does not. Runs whose stages had to queue for a device are left out.
Profile calibrate(Profile profile, std::span<const Candidate> candidates,
                  std::span<const TimedCandidateCut> runs);

double median(std::vector<double> values);

}  // namespace millrace
