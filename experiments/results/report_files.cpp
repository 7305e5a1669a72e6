#include "experiments/results/report_files.h"

#include <millrace/error.h>

#include <algorithm>

#include "experiments/cli/console.h"
#include "experiments/results/report/report.h"
#include "experiments/results/run_folder.h"
#include "runtime/schedule/trace.h"
#include "runtime/util/file.h"

namespace millrace::experiments {

std::size_t timeline_events(const Plan& plan, int microbatches) {
  constexpr std::size_t kEventsPerPass = 5;
  constexpr std::size_t kMost = 50'000;
  const std::size_t steps = 24 + (std::size_t{4} * plan.stages());
  return std::min(kMost, steps * plan.balance.size() * microbatches * kEventsPerPass);
}

void write_timeline(const std::filesystem::path& folder, std::string_view trace, std::size_t events,
                    bool whole) try {
  io::write_atomically(folder / kTimelineFile, shortened_trace(trace, events));
  if (whole) {
    io::write_atomically(folder / kTraceFile, trace);
  }
} catch (const Error& error) {
  print_warning(error.what());
}

void write_report(const std::filesystem::path& folder) try {
  io::write_atomically(folder / kReportFile, render_report(folder));
} catch (const Error& error) {
  print_warning(error.what());
}

}  // namespace millrace::experiments
