#pragma once

#include <optional>
#include <string>
#include <vector>

#include "experiments/programs/timing/workload.h"

namespace millrace::experiments {

/// What millrace-balance finds out.
struct BalanceStudy {
  struct Entry {
    std::string strategy{};
    std::vector<int> balance{};
    CostEstimate estimate{};
    /// Nothing in a prediction, and for a cut that does not fit in memory.
    std::optional<CutTimings> measured{};
  };

  PlanReport planning{};
  double planning_seconds = 0;
  /// The plan's own cut, then the simple ones.
  std::vector<Entry> entries{};
  /// By stage; empty in a prediction.
  std::vector<std::optional<double>> measured_bytes{};

  [[nodiscard]] const Entry& ours() const { return entries.front(); }
  /// Busy for each batch; nothing in a prediction.
  [[nodiscard]] std::optional<double> measured_seconds(int stage) const;
  // These go by the measurements, if there are any.
  [[nodiscard]] double stage_seconds(int stage) const;
  [[nodiscard]] double step_seconds() const;
  [[nodiscard]] int bottleneck() const;
  [[nodiscard]] double idle_share() const;
  /// An entry's step time over ours.
  [[nodiscard]] double slowdown(const Entry& entry) const;
};

// All throw InvalidArgument.

/// Plans for the devices at hand.
BalanceStudy plan_study(const Workload& workload);
/// Times the cuts that fit, and measures the plan's memory.
void measure_study(const Workload& workload, const BenchmarkOptions& rules, BalanceStudy& study);
/// Plans from `--profile`.
BalanceStudy predict_study(const Config& config);

}  // namespace millrace::experiments
