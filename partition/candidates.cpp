#include "partition/candidates.h"

#include <millrace/error.h>

#include <algorithm>
#include <exception>

#include "partition/solve/advice.h"
#include "partition/solve/search.h"
#include "runtime/schedule/plans.h"
#include "runtime/stage/stage_optimizer.h"

namespace millrace {
namespace {

std::vector<Options> with_each_schedule(const Options& options) {
  if (options.schedule != kAutoSchedule) {
    return {options};
  }
  Options each = options;
  // A given cut settles the chunks.
  if (const auto chunks = std::ssize(options.balance); chunks > 0 && options.chunks == 0) {
    each.chunks = options.stages > 0 ? std::max(static_cast<int>(chunks / options.stages), 1) : 1;
  }
  std::vector<Options> all;
  for (int recompute = options.recompute ? 1 : 0; recompute <= 1; ++recompute) {
    for (const Schedule* schedule :
         {&kOneFOneB, &kZeroBubble, &kInterleaved, &kZbv, &kVHalf, &kGPipe}) {
      each.schedule = schedule->name;
      each.recompute = recompute == 1;
      all.push_back(each);
    }
  }
  return all;
}

std::vector<int> stages_to_try(const Options& options, std::vector<int> counts) {
  // If stages are given too, `resolve` gets to refuse that.
  if (!(options.auto_stages || options.auto_replicas) || options.stages != 0 ||
      !options.balance.empty()) {
    return {options.stages};
  }
  const int most = std::max(counts.back() / std::max(options.replicas, 1), 1);
  std::erase_if(counts, [&](int count) { return count >= most; });
  counts.push_back(most);
  return counts;
}

/// `options` name one schedule, and the stages or a cut.
std::vector<Options> with_each_replica_count(const Options& options,
                                             const std::vector<int>& stage_counts) {
  if (!options.auto_replicas || options.replicas != 0) {
    return {options};
  }
  const int stages = options.balance.empty()
                         ? options.stages
                         : static_cast<int>(options.balance.size()) / default_chunks(options);
  // By default, `online` makes a micro-batch for each.
  const int most = options.schedule == kOnline.name && options.microbatches == 0
                       ? stage_counts.back()
                       : microbatches_to_infer(options, 1);
  std::vector<Options> all;
  for (const int count :
       counts_up_to(std::clamp(stage_counts.back() / std::max(stages, 1), 1, most))) {
    Options& each = all.emplace_back(options);
    each.replicas = count;
    each.auto_replicas = false;
  }
  return all;
}

std::vector<Options> choices_in(const Options& options, const std::vector<int>& stage_counts) {
  std::vector<Options> all;
  for (const int stages : stages_to_try(options, stage_counts)) {
    for (Options& each : with_each_schedule(options)) {
      each.stages = stages;
      each.auto_stages = options.auto_stages && options.stages != 0;
      std::ranges::move(with_each_replica_count(each, stage_counts), std::back_inserter(all));
    }
  }
  return all;
}

}  // namespace

std::vector<int> counts_up_to(int most) {
  std::vector<int> counts;
  for (int count = 1; count < most; count *= 2) {
    counts.push_back(count);
  }
  counts.push_back(most);
  return counts;
}

std::vector<ResolvedOptions> resolve_choices(
    const Options& options, const std::vector<int>& stage_counts, int layers,
    const Cluster& cluster, const std::function<void(const ResolvedOptions&)>& check) {
  std::vector<ResolvedOptions> choices;
  std::exception_ptr first_refusal;
  for (const Options& each : choices_in(options, stage_counts)) {
    try {
      ResolvedOptions choice =
          resolve(each, {.balance = each.balance, .chunks = default_chunks(each)}, layers, cluster);
      if (!each.balance.empty() || choice.placement.chunks() == 1) {
        choice.options.balance =
            complete_balance(each.balance.empty() ? std::vector{-1} : each.balance, layers);
      }
      if (check) {
        check(choice);
      }
      choices.push_back(std::move(choice));
    } catch (const InvalidArgument&) {
      first_refusal = first_refusal ? first_refusal : std::current_exception();
    }
  }
  if (choices.empty()) {
    std::rethrow_exception(first_refusal);
  }
  return choices;
}

Candidate candidate_of(const ResolvedOptions& choice, int batch_size,
                       std::vector<StageDevice> devices) {
  const Options& options = choice.options;
  for (StageDevice& stage_device : devices) {
    if (options.memory_limit > 0) {
      stage_device.memory_limit = static_cast<double>(options.memory_limit);
    }
  }
  return {.schedule = choice.schedule,
          .topology = choice.topology,
          .batch_size = batch_size,
          .microbatches = std::min(choice.microbatches_for({batch_size}), batch_size),
          .recompute = options.recompute,
          .max_in_flight = choice.max_in_flight,
          .devices = std::move(devices),
          .balance = options.balance,
          .takes_trial_steps = takes_trial_steps(options)};
}

PlanReport report_on(const Options& asked, const ResolvedOptions& choice, const Profile& profile,
                     const Candidate& candidate, const CandidateCut& cut) {
  Plan plan{.balance = cut.balance,
            .devices = choice.placement.device_names(),
            .chunks = choice.placement.chunks_per_stage,
            .channels_last = profile.channels_last,
            .layers = profile.layer_names(),
            .parameters = profile.parameter_counts(),
            .step_seconds = cut.estimate.step_seconds,
            .replicas = choice.placement.replicas,
            .v_shaped = choice.topology.v_shaped};
  for (const ChunkSeconds& chunk : cut.estimate.chunks) {
    plan.seconds.push_back(chunk.total());
  }
  if (asked.schedule == kAutoSchedule) {
    plan.schedule = choice.options.schedule;
    plan.recompute = choice.options.recompute;
    plan.advised_microbatches = advise_microbatches(profile, candidate, cut.balance);
  }

  PlanReport report{.plan = std::move(plan),
                    .options = choice.options,
                    .profile = profile,
                    .batch_size = candidate.batch_size,
                    .microbatches = candidate.microbatches,
                    .devices = candidate.devices,
                    .is_crowded = candidate.is_crowded(),
                    .estimate = cut.estimate,
                    .profiled_step_seconds = cut.estimate.step_seconds};
  // What the timed runs lost to jitter, the other cuts will lose too.
  const CostModel cost_model(profile, candidate);
  const double simulated = cost_model.estimate(cut.balance).step_seconds;
  const double loss = simulated > 0 ? cut.estimate.step_seconds / simulated : 1;
  for (const auto& [strategy, balance] : simple_cuts(profile, candidate)) {
    report.simple_cuts.push_back({std::string(strategy), balance, cost_model.estimate(balance)});
    report.simple_cuts.back().estimate.step_seconds *= loss;
  }
  return report;
}

}  // namespace millrace
