// millrace-balance: plans a model's stages, runs the plan, and shows predicted beside measured.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <filesystem>

#include "experiments/cli/console.h"
#include "experiments/programs/program.h"
#include "experiments/programs/timing/balance_report.h"
#include "experiments/results/report/report.h"
#include "experiments/results/run_folder.h"
#include "experiments/training/pipeline_options.h"
#include "runtime/util/file.h"

namespace millrace::experiments {
namespace {

BalanceFigures figures_for_report(const Config& config, const BalanceStudy& study) {
  const PlanReport& planning = study.planning;
  BalanceFigures figures{.run = {.config = config,
                                 .plan = planning.plan,
                                 .schedule = planning.options.schedule,
                                 .microbatches = planning.microbatches},
                         .model = planning.profile.model,
                         .batch_size = planning.batch_size,
                         .step = {planning.estimate.step_seconds, measured_step(study.ours())},
                         .bottleneck = study.bottleneck(),
                         .idle_share = study.idle_share()};
  for (int stage = 0; stage < planning.plan.stages(); ++stage) {
    const CostEstimate::Stage& predicted = planning.estimate.stages[stage];
    figures.stages.push_back({.seconds = {predicted.seconds, study.measured_seconds(stage)},
                              .bytes = {predicted.bytes, measured_bytes(study, stage)}});
  }
  for (const BalanceStudy::Entry& entry : study.entries) {
    figures.cuts.push_back({.name = entry.strategy,
                            .balance = entry.balance,
                            .fits = entry.estimate.fits,
                            .seconds = {entry.estimate.step_seconds, measured_step(entry)},
                            .slowdown = study.slowdown(entry)});
  }
  return figures;
}

void finish(const Config& config, const BalanceStudy& study, const std::filesystem::path& folder) {
  BalanceFigures figures = figures_for_report(config, study);
  if (const std::optional<CutTimings>& timing = study.ours().measured; timing) {
    write_timeline(folder, timing->trace, figures.run);
  }
  io::write_atomically(folder / kSummaryFile, to_json(config, study));
  write_report(folder, render_report(figures));
  print_result("\n" + balance_tables(study));
}

void predict(const Config& config, RunFolder& out) {
  const BalanceStudy study = predict_study(config);
  const std::filesystem::path folder = out.claim(study.planning.profile.model);
  print_result(describe_cluster(config, study) + "\nresults   " + folder.string());
  io::write_atomically(folder / kPlanFile, to_json(study.planning.plan));
  finish(config, study, folder);
}

void measure(const Config& config, RunFolder& out) {
  const Workload workload(config);
  print_notice("Profiling and planning...");
  BalanceStudy study = plan_study(workload);
  PlanReport& planning = study.planning;
  planning.profile.model = config.model;

  const std::filesystem::path folder = out.claim();
  print_result(fmt::format(
      "{}\n{}\ndevices   {}\ncut       {}, planned in {:.1f} s\nresults   {}", workload.describe(),
      describe_schedule(planning.options, planning.plan, size_to_split(workload.sample())),
      describe_devices(config, planning.plan), fmt::join(planning.plan.balance, ","),
      study.planning_seconds, folder.string()));
  io::write_atomically(folder / kProfileFile, to_json(planning.profile));
  io::write_atomically(folder / kPlanFile, to_json(planning.plan));

  print_notice("Running the cuts in turns...");
  BenchmarkOptions rules{.keeps_trace = true};
  rules.seconds_a_turn = config.seconds / rules.turns;
  measure_study(workload, rules, study);
  finish(config, study, folder);
}

}  // namespace

bool run_balance(const Config& config) {
  RunFolder out(config);
  if (config.profile.empty()) {
    measure(config, out);
  } else {
    predict(config, out);
  }
  return true;
}

}  // namespace millrace::experiments
