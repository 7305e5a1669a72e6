#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "experiments/results/summary.h"

namespace millrace::experiments {

/// What the report shows of a run of millrace-balance. Times are seconds per step.
struct BalanceFigures {
  /// A prediction has no measurements.
  struct Figure {
    double predicted = 0;
    std::optional<double> measured{};
  };
  struct Stage {
    Figure seconds{};
    Figure bytes{};
  };
  struct Cut {
    std::string name{};
    std::vector<int> balance{};
    bool fits = true;
    Figure seconds{};
    /// The cut's step time divided by the plan's.
    double slowdown = 1;
  };

  /// Has the flags, the plan, the schedule and the timeline.
  Summary run{};
  std::string model{};
  int batch_size = 1;
  Figure step{};
  int bottleneck = 0;
  double idle_share = 0;
  std::vector<Stage> stages{};
  std::vector<Cut> cuts{};
};

// These give the text of report.html. A comparison must have at least one run.
std::string render_report(const Summary& summary);
std::string render_report(const Comparison& comparison);
std::string render_report(const BalanceFigures& balance);

/// How many of a trace's events the report needs to show a few dozen steps.
std::size_t timeline_events(const Plan& plan, int microbatches);

// The report and the timeline are less important than a run's other files, so a failure to write
// them only prints a warning.

void write_report(const std::filesystem::path& folder, std::string_view page);
/// Writes the start of `trace` to timeline.json and into `run.timeline`. Under `--trace` it also
/// writes the whole to trace.json.
void write_timeline(const std::filesystem::path& folder, std::string_view trace, Summary& run);

}  // namespace millrace::experiments
