#include "partition/planner.h"

#include <millrace/error.h>

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "partition/autotune.h"
#include "partition/solve/advice.h"
#include "runtime/comm/world.h"
#include "runtime/device/cpu_quota.h"
#include "runtime/device/devices.h"
#include "runtime/engine/microbatch.h"
#include "runtime/model/sharing.h"

namespace millrace {
namespace {

/// Each count on the CPU has its own threads a stage, and so needs a profile of its own.
std::vector<int> stage_counts(const Options& options, const Backend& backend) {
  if (const World* world = world_of(options)) {
    return counts_up_to(world->size());
  }
  const std::vector<at::Device> devices = find_devices(options.devices, backend);
  if (devices.size() == 1 && devices.front().is_cpu()) {
    const int cores = usable_cpu_threads();
    return counts_up_to(options.threads > 0 ? std::min(options.threads, cores) : cores);
  }
  std::vector<int> counts(devices.size());
  std::iota(counts.begin(), counts.end(), 1);
  return counts;
}

void require_possible_cut(std::span<const Layer> layers, const Variant& variant) {
  const std::vector<NoCutRange> ranges = find_no_cut_ranges(layers, variant.placement.trained_by);
  if (!variant.options.balance.empty()) {
    require_whole(ranges, variant.options.balance);
  }
  std::vector<bool> joined(layers.size());
  for (const NoCutRange& range : ranges) {
    std::fill(joined.begin() + range.first + 1, joined.begin() + range.last + 1, true);
  }
  if (const auto possible = std::ranges::count(joined, false);
      possible < variant.placement.chunks()) {
    const NoCutRange& widest =
        *std::ranges::max_element(ranges, {}, [](const NoCutRange& b) { return b.last - b.first; });
    throw InvalidArgument(fmt::format("the model can be cut into at most {} chunk(s), not {}: {}",
                                      possible, variant.placement.chunks(), widest.reason));
  }
}

/// Measuring a batch that is far too large would take the very memory that it lacks.
void refuse_by_estimate(const PlannerContext& context, const std::vector<Variant>& variants) {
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
      split(context.sample, static_cast<int>(std::max(size.rows / kMostRows, kFewestParts)))
          .front();
  std::vector<Variant> unsplit = variants;
  for (Variant& variant : unsplit) {
    variant.options.microbatches = 1;
  }
  ClusterProfile found =
      profile_cluster({context.layers, few, context.backend}, unsplit, /*channels_last=*/false,
                      /*thorough=*/false);
  for (std::size_t i = 0; i < variants.size(); ++i) {
    Candidate& candidate = found.candidates[i];
    candidate.batch_size = static_cast<int>(size.rows);
    candidate.microbatches = std::min(variants[i].microbatches_for(size), candidate.batch_size);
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

Planning plan_model(const PlannerContext& context, const Options& options, Purpose purpose) {
  // All that can be refused without running the model comes first.
  const std::vector<Variant> variants = variants_of(
      options,
      options.auto_stages || options.auto_replicas ? stage_counts(options, context.backend)
                                                   : std::vector<int>(),
      static_cast<int>(context.layers.size()), context.backend,
      [&](const Variant& variant) { require_possible_cut(context.layers, variant); });
  refuse_by_estimate(context, variants);
  const Variant& first = variants.front();
  const bool channels_last = try_model(context, first);

  const bool picks_schedule = options.schedule == kAutoSchedule;
  const bool wants_timing = purpose == Purpose::report || picks_schedule || variants.size() > 1 ||
                            first.options.balance.empty();
  if (!wants_timing && options.memory_limit == 0) {
    return {.plan = {.balance = first.options.balance,
                     .devices = first.placement.device_names(),
                     .chunks = first.placement.chunks_per_stage,
                     .channels_last = channels_last,
                     .layers = names_of(context.layers),
                     .parameters = parameter_counts(context.layers),
                     .replicas = first.placement.replicas}};
  }

  const ClusterProfile found = profile_cluster(context, variants, channels_last,
                                               purpose == Purpose::report || picks_schedule);
  const std::vector<CandidateCut> cuts = best_cuts(found.profile, found.candidates);
  if (cuts.empty()) {
    refuse_candidates(found.profile, found.candidates);
  }
  const AutotuneResult verdict = wants_timing ? autotune(context, variants, found, cuts)
                                              : AutotuneResult{found.profile, cuts.front()};

  const CandidateCut& winner = verdict.winner;
  const Variant& variant = variants[winner.candidate];
  const Candidate& candidate = found.candidates[winner.candidate];
  Plan plan = plan_of(options, variant, verdict.profile, candidate, winner);
  plan.peer_copies = found.peer_copies;
  return {.plan = plan,
          .options = variant.options,
          .profile = verdict.profile,
          .candidate = candidate,
          .estimate = winner.estimate,
          .profiled_step_seconds =
              CostModel(found.profile, candidate).estimate(winner.balance).step_seconds,
          .timed_runs = verdict.timed_runs};
}

}  // namespace millrace
