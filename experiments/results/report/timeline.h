#pragma once

#include <vector>

#include "experiments/results/report/results.h"

namespace millrace::experiments::report {

/// A stretch of a timeline.
struct Excerpt {
  double start = 0;
  double seconds = 0;
};

/// As many steps as can be told apart in one picture, taken where the pace is typical: not where
/// the pipeline fills or a test interrupts it. There must be a track, and no empty one.
Excerpt typical_excerpt(const std::vector<Track>& tracks);

}  // namespace millrace::experiments::report
