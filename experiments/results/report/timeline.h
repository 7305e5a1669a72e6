#pragma once

#include <string>
#include <vector>

#include "experiments/results/report/html.h"

namespace millrace::experiments::report {

/// An action or a transfer, with its times in seconds.
struct Span {
  std::string name{};
  double start = 0;
  double end = 0;
  double batch = kUnknown;
  double microbatch = kUnknown;
};

/// A stage or a link, with its spans in order of time.
struct Track {
  std::string name{};
  std::vector<Span> spans{};
};

/// A stretch of a timeline.
struct Excerpt {
  double start = 0;
  double seconds = 0;
};

/// Picks as many steps as can be told apart in one picture, from where the pace is typical: not
/// where the pipeline fills or a test interrupts it. There must be a track, and no empty one.
Excerpt typical_excerpt(const std::vector<Track>& tracks);

}  // namespace millrace::experiments::report
