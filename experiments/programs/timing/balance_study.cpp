#include "experiments/programs/timing/balance_study.h"

#include <millrace/error.h>

#include <c10/util/FunctionRef.h>
#include <fmt/format.h>

#include <chrono>

#include "experiments/training/other_ranks.h"
#include "experiments/training/pipeline_options.h"
#include "runtime/schedule/plans.h"
#include "runtime/util/file.h"

namespace millrace::experiments {
namespace {

BalanceStudy study_of(const std::optional<Plan>& saved, c10::function_ref<PlanReport()> plan) {
  const auto start = std::chrono::steady_clock::now();
  BalanceStudy study{.planning = plan()};
  study.planning_seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();

  PlanReport& planning = study.planning;
  if (saved && saved->schedule == planning.options.schedule) {
    planning.plan.schedule = saved->schedule;
    planning.plan.recompute = planning.options.recompute;
  }
  const bool is_given = !planning.options.balance.empty() && planning.plan.balance.size() > 1;
  study.entries.push_back(
      {is_given ? "given" : "planned", planning.plan.balance, planning.estimate});
  for (const auto& [strategy, balance, estimate] : planning.simple_cuts) {
    study.entries.push_back({strategy, balance, estimate});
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
  return timing ? std::optional(timing->stage_seconds(stage, planning.plan)) : std::nullopt;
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
    return entry.measured->ratio_to(*timing);
  }
  return entry.estimate.step_seconds / planning.estimate.step_seconds;
}

BalanceStudy plan_study(const Workload& workload) {
  return study_of(workload.saved_plan(), [&] {
    announce_planning(workload.config(), workload.model(), workload.options());
    return profile_and_plan(workload.net(), workload.sample(), workload.options());
  });
}

void measure_study(const Workload& workload, const BenchmarkOptions& rules, BalanceStudy& study) {
  std::vector<std::vector<int>> cuts;
  for (const BalanceStudy::Entry& entry : study.entries) {
    if (entry.estimate.fits) {
      cuts.push_back(entry.balance);
    }
  }
  const Plan& plan = study.planning.plan;
  const Options& options = study.planning.options;
  announce_planning(workload.config(), workload.model(), options);
  std::vector<CutTimings> timings =
      benchmark_cuts(workload.net(), workload.sample(), plan, options, cuts, rules);
  announce_planning(workload.config(), workload.model(), options);
  study.measured_bytes = measure_peak_memory(workload.net(), workload.sample(), plan, options);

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
