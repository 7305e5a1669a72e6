#include <millrace/system.h>

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "bench/suites.h"
#include "experiments/programs/timing/balance_study.h"
#include "runtime/util/numbers.h"

namespace millrace::bench {
namespace {

using experiments::BalanceStudy;
using experiments::Config;
using experiments::Workload;

double percent_off(double predicted, double measured) { return 100 * (predicted / measured - 1); }

/// Plans afresh in each iteration, then times the plan against the simple cuts. The counters are
/// medians over the iterations; an error is the size of one, in percent.
void predict_and_measure(benchmark::State& state, const Config& config) {
  const Workload workload(config);
  std::map<std::string, std::vector<double>> figures;
  for ([[maybe_unused]] auto turn : state) {
    BalanceStudy study = experiments::plan_study(workload);
    experiments::measure_study(workload, {.seconds_a_turn = 0.3}, study);
    const PlanReport& planning = study.planning;
    figures["planning_s"].push_back(study.planning_seconds);
    figures["step_ms"].push_back(1000 * study.step_seconds());
    figures["step_error"].push_back(
        std::abs(percent_off(planning.plan.step_seconds, study.step_seconds())));
    figures["profile_only_error"].push_back(
        std::abs(percent_off(planning.profiled_step_seconds, study.step_seconds())));
    double& worst = figures["memory_error"].emplace_back();
    for (int stage = 0; stage < planning.plan.stages(); ++stage) {
      if (const std::optional<double> bytes = study.measured_bytes[stage]) {
        worst =
            std::max(worst, std::abs(percent_off(planning.estimate.stages[stage].bytes, *bytes)));
      }
    }
    for (const BalanceStudy::Entry& entry : std::span(study.entries).subspan(1)) {
      std::string name = entry.strategy;
      std::ranges::replace(name, ' ', '_');
      figures[name].push_back(study.slowdown(entry));
    }
  }
  for (const auto& [name, values] : figures) {
    state.counters[name] = median(values);
  }
}

/// Runs every cut in two once, and then times the fastest few against the plan. `over_best` is the
/// plan's step time over that of the cut that beats it most.
void against_all_cuts(benchmark::State& state, Config config) {
  constexpr std::size_t kRivals = 4;
  config.stages = 2;
  const Workload workload(config);
  for ([[maybe_unused]] auto turn : state) {
    const PlanReport planning =
        profile_and_plan(workload.net(), workload.sample(), workload.options());
    const int layers = planning.profile.layer_count();
    std::vector<std::vector<int>> cuts;
    for (int first = 1; first < layers; ++first) {
      cuts.push_back({first, layers - first});
    }
    std::vector<CutTimings> all =
        benchmark_cuts(workload.net(), workload.sample(), planning.plan, planning.options, cuts,
                       {.turns = 1, .seconds_a_turn = 0.1, .fewest_steps = 2});
    std::ranges::sort(all, {}, &CutTimings::step_seconds);

    cuts = {planning.plan.balance};
    std::ranges::transform(std::span(all).first(kRivals), std::back_inserter(cuts),
                           &CutTimings::balance);
    const std::vector<CutTimings> finalists =
        benchmark_cuts(workload.net(), workload.sample(), planning.plan, planning.options, cuts,
                       {.turns = 7, .seconds_a_turn = 0.3});
    const auto lead = [&](const CutTimings& timing) { return finalists.front().ratio_to(timing); };
    const CutTimings best = std::ranges::max(finalists, {}, lead);
    state.counters = {{"cuts", layers - 1},
                      {"planned_cut", planning.plan.balance.front()},
                      {"best_cut", best.balance.front()},
                      {"over_best", lead(best)}};
  }
}

/// Predictions for a core a stage, from a profile on one. `even` is the mean stage's time over the
/// slowest's, which is all that the layers' sizes decide; `efficiency` adds the schedule's idle
/// time.
void predict_efficiency(benchmark::State& state, Config config) {
  config.stages = 1;
  config.threads = 1;
  const Workload workload(config);
  for ([[maybe_unused]] auto turn : state) {
    const Profile profile =
        profile_and_plan(workload.net(), workload.sample(), workload.options()).profile;
    for (const int stages : {4, 8}) {
      const CostEstimate estimate =
          plan_from_profile(profile, workload.options(stages), {}).estimate;
      const double slowest =
          std::ranges::max(estimate.stages, {}, &CostEstimate::Stage::seconds).seconds;
      state.counters[fmt::format("efficiency_{}", stages)] = estimate.efficiency();
      state.counters[fmt::format("even_{}", stages)] =
          estimate.efficiency() * estimate.step_seconds / slowest;
    }
  }
}

}  // namespace

void register_planning() {
  const SystemInfo system = system_info();
  // Every cut of the deep models takes long to run, so that study has smaller batches.
  for (const auto& [model, batch_size, for_all_cuts] : {std::tuple{"convnet", 32, 32},
                                                        {"resnet20", 32, 8},
                                                        {"resnet50", 32, 8},
                                                        {"densenet100", 4, 1},
                                                        {"gpt-tiny", 16, 8}}) {
    Config config{.model = model, .batch_size = batch_size, .devices = {"cpu"}};
    // Its tied weights need an exact schedule.
    config.schedules = {models::takes_tokens(model) ? "1f1b" : "online"};
    const std::string name = fmt::format("{}/batch:{}", model, batch_size);
    add_study("cpu/efficiency/" + name, 1, predict_efficiency, config);
    Config smaller = config;
    smaller.batch_size = for_all_cuts;
    add_study(fmt::format("cpu/all_cuts/{}/batch:{}", model, for_all_cuts), 1, against_all_cuts,
              smaller);
    constexpr int kLayersOfConvnet = 14;
    config.stages = std::min(system.cpu_threads, kLayersOfConvnet);
    add_study("cpu/balance/" + name, 3, predict_and_measure, config);
    if (system.gpus > 0 && config.model == "resnet50") {
      config.devices = {"cuda"};
      config.stages = std::max(system.gpus, 2);
      add_study("gpu/balance/" + name, 1, predict_and_measure, config);
    }
  }
}

}  // namespace millrace::bench
