#include <millrace/error.h>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "partition/planner.h"
#include "partition/solve/advice.h"

namespace millrace {
namespace {

/// Of several thread counts on a CPU, the fewest.
int kind_measured_on(const Profile& profile, const std::string& device) {
  std::optional<int> found;
  std::vector<std::string> known;
  for (int kind = 0; kind < std::ssize(profile.devices); ++kind) {
    const DeviceProfile& each = profile.devices[kind];
    known.push_back(each.device);
    if (each.device == device && (!found || each.threads < profile.devices[*found].threads)) {
      found = kind;
    }
  }
  if (!found) {
    throw InvalidArgument(
        fmt::format("the profile has no device '{}'; it has {}", device, fmt::join(known, ", ")));
  }
  return *found;
}

std::vector<Seat> imagined_seats(const Profile& profile, const Hypothesis& hypothesis, int stages) {
  LinkProfile link = std::ranges::min(profile.links, {}, &LinkProfile::bandwidth);
  link.latency = hypothesis.link_latency.value_or(link.latency);
  link.bandwidth = hypothesis.link_bandwidth.value_or(link.bandwidth);
  link.copies = link.copies || hypothesis.link_latency || hypothesis.link_bandwidth ||
                profile.devices.front().device != "cpu";

  const std::vector<std::string> devices =
      hypothesis.devices.empty() ? std::vector{profile.devices.front().device} : hypothesis.devices;
  const std::int64_t used = std::min<std::int64_t>(std::ssize(devices), stages);
  std::vector<Seat> seats;
  for (int stage = 0; stage < stages; ++stage) {
    const int kind = kind_measured_on(profile, devices[stage * used / stages]);
    seats.push_back({.kind = kind,
                     .device = stage,
                     .memory_limit = static_cast<double>(profile.devices[kind].memory_bytes),
                     .link = link,
                     .replica_link = link});
  }
  return seats;
}

}  // namespace

Planning plan_hypothesis(const Profile& profile, Options options, const Hypothesis& hypothesis) {
  // The options are checked as for stages on the CPU, of which there can be any number.
  const Backend no_gpus;
  options.devices = {"cpu"};
  options.alone = true;
  constexpr int kUsualMost = 64;
  const int listed =
      hypothesis.devices.size() > 1 ? static_cast<int>(hypothesis.devices.size()) : 0;
  const int given = hypothesis.device_count > 0 ? hypothesis.device_count : listed;
  if (!options.auto_stages && !options.auto_replicas && options.stages == 0 &&
      options.balance.empty() && given > 0) {
    options.stages = std::max(given / std::max(options.replicas, 1), 1);
  }
  const std::vector<Variant> variants = variants_of(
      options, counts_up_to(given > 0 ? given : kUsualMost), profile.layer_count(), no_gpus);
  std::vector<Scenario> scenarios;
  scenarios.reserve(variants.size());
  for (const Variant& variant : variants) {
    scenarios.push_back(
        scenario_of(variant, hypothesis.batch_size > 0 ? hypothesis.batch_size : profile.batch_size,
                    imagined_seats(profile, hypothesis, variant.setup.stages())));
  }
  const std::vector<Proposal> proposals = best_proposals(profile, scenarios);
  if (proposals.empty()) {
    refuse_scenarios(profile, scenarios);
  }
  const Proposal& best = proposals.front();
  Planning planning{
      .plan = plan_of(options, variants[best.scenario], profile, scenarios[best.scenario], best),
      .options = variants[best.scenario].options,
      .profile = profile,
      .scenario = scenarios[best.scenario],
      .forecast = best.forecast,
      .profiled_step_seconds = best.forecast.step_seconds};
  planning.plan.devices.clear();
  return planning;
}

}  // namespace millrace
