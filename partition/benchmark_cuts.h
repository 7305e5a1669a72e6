#pragma once

#include <string>
#include <vector>

#include "partition/planner.h"
#include "partition/solve/calibration.h"

namespace millrace {

/// How one cut did in a race.
struct CutTimings {
  std::vector<int> balance{};
  std::vector<Timing> turns{};
  /// Of its last turn.
  std::string trace{};

  // Medians over the turns.
  [[nodiscard]] double step_seconds() const;
  [[nodiscard]] double stage_seconds(int stage, int stages) const;
  /// Its step time over the other's, in each turn. That holds still when the machine does not.
  [[nodiscard]] std::vector<double> ratios_to(const CutTimings& other) const;
};

struct BenchmarkOptions {
  int turns = 3;
  /// Of the steady state, for each cut, by the plan's prediction.
  double seconds_a_turn = 0.5;
  int fewest_steps = 4;
  bool keeps_trace = false;
};

/// Times the plan with each of the cuts in turns. Equal cuts share their runs.
std::vector<CutTimings> benchmark_cuts(const PlannerContext& context, const Planning& planning,
                                       const std::vector<std::vector<int>>& cuts,
                                       const BenchmarkOptions& rules);

}  // namespace millrace
