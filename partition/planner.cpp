#include "partition/planner.h"

#include <millrace/error.h>

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "partition/autotune.h"
#include "partition/solve/advice.h"
#include "runtime/device/cpu.h"
#include "runtime/device/devices.h"
#include "runtime/engine/microbatch.h"
#include "runtime/model/sharing.h"

namespace millrace {
namespace {

/// Each count on the CPU has its own threads a stage, and so needs a profile of its own.
std::vector<int> stage_counts(const Options& options, const Cluster& cluster) {
  if (cluster.world != nullptr) {
    return counts_up_to(cluster.world->size());
  }
  const std::vector<at::Device> devices = find_devices(options.devices, cluster.backend);
  if (devices.size() == 1 && devices.front().is_cpu()) {
    const int cores = usable_cpu_threads();
    return counts_up_to(options.threads > 0 ? std::min(options.threads, cores) : cores);
  }
  std::vector<int> counts(devices.size());
  std::iota(counts.begin(), counts.end(), 1);
  return counts;
}

void require_possible_cut(std::span<const Layer> layers, const ResolvedOptions& choice) {
  const std::vector<NoCutRange> ranges = find_no_cut_ranges(layers, choice.trained_by);
  if (!choice.options.balance.empty()) {
    require_whole(ranges, choice.options.balance);
  }
  std::vector<bool> joined(layers.size());
  for (const NoCutRange& range : ranges) {
    std::fill(joined.begin() + range.first + 1, joined.begin() + range.last + 1, true);
  }
  if (const auto possible = std::ranges::count(joined, false);
      possible < choice.placement.chunks()) {
    const NoCutRange& widest =
        *std::ranges::max_element(ranges, {}, [](const NoCutRange& b) { return b.last - b.first; });
    throw InvalidArgument(fmt::format("the model can be cut into at most {} chunk(s), not {}: {}",
                                      possible, choice.placement.chunks(), widest.reason));
  }
}

/// Measuring a batch that is far too large would take the very memory that it lacks.
void refuse_by_estimate(const PlannerContext& context,
                        const std::vector<ResolvedOptions>& choices) {
  constexpr std::int64_t kMostRows = 32;
  constexpr std::int64_t kFewestParts = 4;
  constexpr std::size_t kLargeInput = 32 << 20;
  // Scaling overrates what does not grow with the rows, such as workspaces.
  constexpr double kMargin = 2;
  const BatchSize size = size_to_split(context.sample);
  if (size.rows < 2 * kFewestParts ||
      context.sample.input.tensors().front().nbytes() < kLargeInput) {
    return;
  }
  const Batch few =
      split_batch(context.sample, static_cast<int>(std::max(size.rows / kMostRows, kFewestParts)))
          .front();
  std::vector<ResolvedOptions> unsplit = choices;
  for (ResolvedOptions& choice : unsplit) {
    choice.options.microbatches = 1;
  }
  ClusterProfile found = profile_cluster({context.layers, few, context.backend, context.channel},
                                         unsplit, /*channels_last=*/false,
                                         /*thorough=*/false);
  for (std::size_t i = 0; i < choices.size(); ++i) {
    Candidate& candidate = found.candidates[i];
    candidate.batch_size = static_cast<int>(size.rows);
    candidate.microbatches = std::min(choices[i].microbatches_for(size), candidate.batch_size);
  }
  std::vector<Candidate> lenient = found.candidates;
  for (Candidate& candidate : lenient) {
    for (StageDevice& stage_device : candidate.devices) {
      stage_device.memory_limit *= kMargin;
    }
  }
  if (best_cuts(found.profile, lenient).empty()) {
    refuse_candidates(found.profile, found.candidates);
  }
}

}  // namespace

PlanReport plan_model(const PlannerContext& context, const Options& options, Purpose purpose) {
  // All that can be refused without running the model comes first.
  const std::vector<ResolvedOptions> choices = resolve_choices(
      options,
      options.auto_stages || options.auto_replicas ? stage_counts(options, context.cluster())
                                                   : std::vector<int>(),
      static_cast<int>(context.layers.size()), context.cluster(),
      [&](const ResolvedOptions& choice) { require_possible_cut(context.layers, choice); });
  refuse_by_estimate(context, choices);
  const ResolvedOptions& first = choices.front();
  const bool channels_last = try_model(context, first);

  const bool picks_schedule = options.schedule == kAutoSchedule;
  const bool wants_timing = purpose == Purpose::report || picks_schedule || choices.size() > 1 ||
                            first.options.balance.empty();
  if (!wants_timing && options.memory_limit == 0) {
    return {.plan = {.balance = first.options.balance,
                     .devices = first.placement.device_names(),
                     .chunks = first.placement.chunks_per_stage,
                     .channels_last = channels_last,
                     .layers = names_of(context.layers),
                     .parameters = parameter_counts(context.layers),
                     .replicas = first.placement.replicas,
                     .v_shaped = first.topology.v_shaped}};
  }

  const ClusterProfile found = profile_cluster(context, choices, channels_last,
                                               purpose == Purpose::report || picks_schedule);
  const std::vector<CandidateCut> cuts = best_cuts(found.profile, found.candidates);
  if (cuts.empty()) {
    refuse_candidates(found.profile, found.candidates);
  }
  const AutotuneResult tuned = wants_timing ? autotune(context, choices, found, cuts)
                                            : AutotuneResult{found.profile, cuts.front()};

  const CandidateCut& winner = tuned.winner;
  const ResolvedOptions& choice = choices[winner.candidate];
  const Candidate& candidate = found.candidates[winner.candidate];
  PlanReport report = report_on(options, choice, tuned.profile, candidate, winner);
  report.plan.peer_copies = found.peer_copies;
  report.profiled_step_seconds =
      CostModel(found.profile, candidate).estimate(winner.balance).step_seconds;
  report.timed_runs = tuned.timed_runs;
  return report;
}

Plan balance(const Model& model, const Batch& sample, const Options& options) {
  return plan_on_all_ranks(model, sample, options, [&](const PlannerContext& context) {
    return plan_model(context, options, Purpose::plan).plan;
  });
}

PlanReport profile_and_plan(const Model& model, const Batch& sample, const Options& options) {
  PlanReport report;
  report.plan = plan_on_all_ranks(model, sample, options, [&](const PlannerContext& context) {
    report = plan_model(context, options, Purpose::report);
    return report.plan;
  });
  return report;
}

}  // namespace millrace
