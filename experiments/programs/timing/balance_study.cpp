#include "experiments/programs/timing/balance_study.h"

#include <millrace/error.h>

#include <fmt/format.h>

#include <chrono>

#include "experiments/training/errands.h"
#include "experiments/training/pipeline_options.h"
#include "partition/measure/peak_memory.h"
#include "partition/solve/strategies.h"
#include "runtime/schedule/cut.h"
#include "runtime/util/file.h"

namespace millrace::experiments {
namespace {

BalanceStudy study_of(const std::optional<Plan>& saved, c10::function_ref<Planning()> plan) {
  const auto start = std::chrono::steady_clock::now();
  BalanceStudy study{.planning = plan()};
  study.planning_seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();

  Planning& planning = study.planning;
  if (saved && saved->schedule == planning.options.schedule) {
    planning.plan.schedule = saved->schedule;
    planning.plan.recompute = planning.options.recompute;
  }
  const bool is_given = !planning.candidate.balance.empty() && planning.plan.balance.size() > 1;
  study.entries.push_back(
      {is_given ? "given" : "planned", planning.plan.balance, planning.estimate});
  const CostModel cost_model(planning.profile, planning.candidate);
  // What the timed runs lost to jitter, the other cuts will lose too.
  const double simulated = cost_model.estimate(planning.plan.balance).step_seconds;
  const double loss = simulated > 0 ? planning.estimate.step_seconds / simulated : 1;
  for (const auto& [strategy, balance] : simple_cuts(planning.profile, planning.candidate)) {
    study.entries.push_back({std::string(strategy), balance, cost_model.estimate(balance)});
    study.entries.back().estimate.step_seconds *= loss;
  }
  return study;
}

Profile read_profile(const Config& config) {
  io::InputFile file(config.profile);
  const std::string text = file.read(file.size());
  try {
    Profile profile = profile_from_json(text);
    if (config.given.contains("--model") && config.model != profile.model) {
      throw InvalidArgument(fmt::format("it is of the model '{}', not of '{}'; leave out --model",
                                        profile.model, config.model));
    }
    return profile;
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(fmt::format("--profile {}: {}", config.profile.string(), error.what()));
  }
}

}  // namespace

std::optional<double> BalanceStudy::measured_seconds(int stage) const {
  const std::optional<CutTimings>& timing = ours().measured;
  return timing ? std::optional(timing->stage_seconds(stage, planning.plan.stages()))
                : std::nullopt;
}

double BalanceStudy::stage_seconds(int stage) const {
  return measured_seconds(stage).value_or(planning.estimate.stages[stage].seconds);
}

double BalanceStudy::step_seconds() const {
  const std::optional<CutTimings>& timing = ours().measured;
  return timing ? timing->step_seconds() : planning.estimate.step_seconds;
}

int BalanceStudy::bottleneck() const {
  int slowest = 0;
  for (int stage = 1; stage < planning.plan.stages(); ++stage) {
    slowest = stage_seconds(stage) > stage_seconds(slowest) ? stage : slowest;
  }
  return slowest;
}

double BalanceStudy::idle_share() const {
  double busy = 0;
  for (int stage = 0; stage < planning.plan.stages(); ++stage) {
    busy += stage_seconds(stage) / planning.plan.stages();
  }
  return busy < step_seconds() ? 1 - busy / step_seconds() : 0;
}

double BalanceStudy::slowdown(const Entry& entry) const {
  const std::optional<CutTimings>& timing = ours().measured;
  if (entry.measured && timing) {
    return median(entry.measured->ratios_to(*timing));
  }
  return entry.estimate.step_seconds / planning.estimate.step_seconds;
}

BalanceStudy plan_study(const Workload& workload) {
  return study_of(workload.saved_plan(), [&] {
    Planning planning;
    plan_on_all_ranks(workload.model(), workload.context(), workload.options(), [&] {
      planning = plan_model(workload.context(), workload.options(), Purpose::report);
      return planning.plan;
    });
    return planning;
  });
}

void measure_study(const Workload& workload, const BenchmarkOptions& rules, BalanceStudy& study) {
  const PlannerContext context = workload.context();
  std::vector<std::vector<int>> cuts;
  for (const BalanceStudy::Entry& entry : study.entries) {
    if (entry.estimate.fits) {
      cuts.push_back(entry.balance);
    }
  }
  const Planning& planning = study.planning;
  std::vector<CutTimings> timings;
  plan_on_all_ranks(workload.model(), context, planning.options, [&] {
    timings = benchmark_cuts(context, planning, cuts, rules);
    TimedRun timed_run(context.layers, context.sample, planning.plan, planning.options,
                       context.backend);
    study.measured_bytes = measure_peak_memory(timed_run, context.backend);
    return planning.plan;
  });
  auto timing = timings.begin();
  for (BalanceStudy::Entry& entry : study.entries) {
    if (entry.estimate.fits) {
      entry.measured = std::move(*timing++);
    }
  }
}

BalanceStudy predict_study(const Config& config) {
  const Profile profile = read_profile(config);
  Options options = pipeline_options(config, profile.layer_count());
  if (!profile.trains) {
    options.loss = {};
  }
  const std::optional<Plan> plan = read_plan(config);
  if (plan) {
    require_same_model(*plan, profile.layer_names(), profile.parameter_counts());
    options = following(*plan, options, config);
  }
  const ClusterSpec cluster{
      .devices = config.devices,
      .link_latency = config.link_latency,
      .link_bandwidth = config.link_bandwidth,
      .batch_size = config.given.contains("--batch-size") ? static_cast<int>(config.batch_size) : 0,
      .device_count = config.device_count.value_or(0)};
  return study_of(plan, [&] { return plan_from_profile(profile, options, cluster); });
}

}  // namespace millrace::experiments
