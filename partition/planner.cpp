#include "partition/planner.h"

#include <millrace/error.h>

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "partition/contest.h"
#include "partition/solve/advice.h"
#include "runtime/device/cpu_quota.h"
#include "runtime/device/devices.h"
#include "runtime/engine/intake.h"
#include "runtime/model/sharing.h"
#include "runtime/ranks/world.h"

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
  const std::vector<Bond> bonds = find_bonds(layers, variant.setup.trained_by);
  if (!variant.options.balance.empty()) {
    require_whole(bonds, variant.options.balance);
  }
  std::vector<bool> joined(layers.size());
  for (const Bond& bond : bonds) {
    std::fill(joined.begin() + bond.first + 1, joined.begin() + bond.last + 1, true);
  }
  if (const auto possible = std::ranges::count(joined, false); possible < variant.setup.chunks()) {
    const Bond& widest =
        *std::ranges::max_element(bonds, {}, [](const Bond& b) { return b.last - b.first; });
    throw InvalidArgument(fmt::format("the model can be cut into at most {} piece(s), not {}: {}",
                                      possible, variant.setup.chunks(), widest.reason));
  }
}

/// Measuring a batch that is far too large would take the very memory that it lacks.
void refuse_by_estimate(const Subject& subject, const std::vector<Variant>& variants) {
  constexpr std::int64_t kMostRows = 32;
  constexpr std::int64_t kFewestParts = 4;
  constexpr std::size_t kLargeInput = 32 << 20;
  // Scaling overrates what does not grow with the rows, such as workspaces.
  constexpr double kMargin = 2;
  const BatchSize size = size_to_split(subject.sample);
  if (size.rows < 2 * kFewestParts ||
      subject.sample.input.tensors().front().nbytes() < kLargeInput) {
    return;
  }
  const Batch few =
      split(subject.sample, static_cast<int>(std::max(size.rows / kMostRows, kFewestParts)))
          .front();
  std::vector<Variant> unsplit = variants;
  for (Variant& variant : unsplit) {
    variant.options.microbatches = 1;
  }
  Survey found = survey({subject.layers, few, subject.backend}, unsplit, /*channels_last=*/false,
                        /*thorough=*/false);
  for (std::size_t i = 0; i < variants.size(); ++i) {
    Scenario& scenario = found.scenarios[i];
    scenario.batch_size = static_cast<int>(size.rows);
    scenario.microbatches = std::min(variants[i].microbatches_for(size), scenario.batch_size);
  }
  std::vector<Scenario> lenient = found.scenarios;
  for (Scenario& scenario : lenient) {
    for (Seat& seat : scenario.seats) {
      seat.memory_limit *= kMargin;
    }
  }
  if (best_proposals(found.profile, lenient).empty()) {
    refuse_scenarios(found.profile, found.scenarios);
  }
}

}  // namespace

Planning plan_model(const Subject& subject, const Options& options, Purpose purpose) {
  // All that can be refused without running the model comes first.
  const std::vector<Variant> variants = variants_of(
      options,
      options.auto_stages || options.auto_replicas ? stage_counts(options, subject.backend)
                                                   : std::vector<int>(),
      static_cast<int>(subject.layers.size()), subject.backend,
      [&](const Variant& variant) { require_possible_cut(subject.layers, variant); });
  refuse_by_estimate(subject, variants);
  const Variant& first = variants.front();
  const bool channels_last = try_model(subject, first);

  const bool picks_schedule = options.schedule == kAutoSchedule;
  const bool wants_timing = purpose == Purpose::report || picks_schedule || variants.size() > 1 ||
                            first.options.balance.empty();
  if (!wants_timing && options.memory_limit == 0) {
    return {.plan = {.balance = first.options.balance,
                     .devices = first.setup.device_names(),
                     .chunks = first.setup.chunks_per_stage,
                     .channels_last = channels_last,
                     .layers = names_of(subject.layers),
                     .parameters = parameter_counts(subject.layers),
                     .replicas = first.setup.replicas}};
  }

  const Survey found =
      survey(subject, variants, channels_last, purpose == Purpose::report || picks_schedule);
  const std::vector<Proposal> proposals = best_proposals(found.profile, found.scenarios);
  if (proposals.empty()) {
    refuse_scenarios(found.profile, found.scenarios);
  }
  const Verdict verdict = wants_timing ? hold_contest(subject, variants, found, proposals)
                                       : Verdict{found.profile, proposals.front()};

  const Proposal& winner = verdict.winner;
  const Variant& variant = variants[winner.scenario];
  const Scenario& scenario = found.scenarios[winner.scenario];
  Plan plan = plan_of(options, variant, verdict.profile, scenario, winner);
  plan.peer_copies = found.peer_copies;
  return {.plan = plan,
          .options = variant.options,
          .profile = verdict.profile,
          .scenario = scenario,
          .forecast = winner.forecast,
          .profiled_step_seconds =
              Forecaster(found.profile, scenario).forecast(winner.balance).step_seconds,
          .rehearsals = verdict.rehearsals};
}

}  // namespace millrace
