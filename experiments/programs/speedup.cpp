// millrace-speedup: throughput and latency on random input, for several numbers of stages.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>

#include "experiments/cli/console.h"
#include "experiments/cli/flags.h"
#include "experiments/cli/table.h"
#include "experiments/programs/program.h"
#include "experiments/programs/timing/workload.h"
#include "experiments/results/run_folder.h"
#include "experiments/results/summary.h"
#include "experiments/results/terminal.h"
#include "experiments/text.h"
#include "experiments/training/other_ranks.h"
#include "experiments/training/pipeline_options.h"
#include "runtime/device/cpu.h"
#include "runtime/util/file.h"

namespace millrace::experiments {
namespace {

struct Run {
  Options options;
  Plan plan;
  StepTimes measured{};
  /// Whether every stage replayed graphs.
  bool graphed = false;
  /// As in Summary.
  double contention = 0;
};

/// Plans all runs first, so that none is refused after another has been timed.
std::vector<Run> plan_runs(const Config& config, const Workload& workload) {
  std::vector<int> counts = config.stage_counts;
  if (counts.empty()) {
    // 0 is the library's default, or what the cut says.
    const bool has_cut = !config.plan.empty() || !config.balance.empty();
    counts = has_cut ? std::vector{0} : std::vector{1, 0};
  }
  std::vector<Run> runs;
  for (const int stages : counts) {
    print_notice(stages > 0 ? fmt::format("Planning {}...", counted(stages, "stage"))
                            : "Planning...");
    const Options options = workload.options(stages);
    Plan plan = balance_on_all_ranks(config, workload.model(), workload.sample(), options);
    if (workload.saved_plan()) {
      plan.peer_copies = workload.saved_plan()->peer_copies;
    }
    if (stages > 0 || runs.empty() || plan.stages() > 1) {
      runs.push_back({with_choices_of(plan, options), plan});
    }
  }
  return runs;
}

void report(const Config& config, const std::vector<Run>& runs,
            const std::filesystem::path& folder) {
  Table table({{"stages"}, {"samples/s"}, {"speed-up"}, {"median latency"}, {"99th percentile"}});
  std::string csv = "stages,samples_per_second,speed_up,latency_median_ms,latency_p99_ms\n";
  Json json = start_summary(Status::completed);
  json["model"] = config.model;
  json["mode"] = config.mode;
  std::string footnote;
  for (const auto& [options, plan, measured, graphed, contention] : runs) {
    const bool contended = &plan != &runs.front().plan &&
                           std::max(contention, runs.front().contention) > kMostContention;
    footnote = contended ? "\n* measured while other programs took the cores" : footnote;
    const double rate = static_cast<double>(config.batch_size) / measured.step_seconds;
    const double speed_up = runs.front().measured.step_seconds / measured.step_seconds;
    const double median = 1000 * measured.median_latency;
    const double p99 = 1000 * measured.p99_latency;
    table.add({stages_of(plan), fmt::format("{:.1f}", rate),
               fmt::format("{:.2f}x{}", speed_up, contended ? "*" : ""),
               fmt::format("{:.2f} ms", median), fmt::format("{:.2f} ms", p99)});
    csv += fmt::format("{},{},{},{},{}\n", plan.stages(), rate, speed_up, median, p99);
    json["runs"].push_back({{"stages", plan.stages()},
                            {"replicas", plan.replicas},
                            {"processes", processes_of(config, plan)},
                            {"schedule", options.schedule},
                            {"samples_per_second", rate},
                            {"speed_up", speed_up},
                            {"speed_up_contended", contended},
                            {"contention", contention},
                            {"latency_median_ms", median},
                            {"latency_p99_ms", p99},
                            {"steps", measured.steps},
                            {"cuda_graphs", graphed},
                            {"plan", Json::parse(to_json(plan))}});
  }
  json["options"] = flags_json(Program::speedup, config);
  io::write_atomically(folder / kSpeedupFile, csv);
  io::write_atomically(folder / kSummaryFile, dump_json(json));
  print_result("\n" + table.text() + footnote);
}

}  // namespace

bool run_speedup(const Config& config) {
  RunFolder out(config);
  const Workload workload(config);
  std::vector<Run> runs = plan_runs(config, workload);

  const std::filesystem::path folder = out.claim();
  print_result(workload.describe() + "\nresults   " + folder.string());
  for (Run& run : runs) {
    print_result("\n" +
                 describe_plan(config, run.options, run.plan, size_to_split(workload.sample())));
    Pipeline pipeline = pipeline_on_all_ranks(config, workload.model(), run.plan, run.options);
    ContentionMeter meter(pids_on_this_host(config));
    run.measured = workload.time(pipeline, config.seconds);
    run.contention = meter.take_share();
    const std::vector<StageStats> stages = pipeline.stats().stages;
    report_graph_obstacles(stages);
    run.graphed = std::ranges::min(stages, {}, &StageStats::replays).replays > 0;
    if (config.trace && &run == &runs.back()) {
      io::write_atomically(folder / kTraceFile, pipeline.trace());
    }
  }
  report(config, runs, folder);
  return true;
}

}  // namespace millrace::experiments
