#include <millrace/error.h>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "partition/candidates.h"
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

std::vector<StageDevice> assumed_devices(const Profile& profile, const ClusterSpec& cluster,
                                         int stages) {
  LinkProfile link = std::ranges::min(profile.links, {}, &LinkProfile::bandwidth);
  link.latency = cluster.link_latency.value_or(link.latency);
  link.bandwidth = cluster.link_bandwidth.value_or(link.bandwidth);
  link.copies = link.copies || cluster.link_latency || cluster.link_bandwidth ||
                profile.devices.front().device != "cpu";

  const std::vector<std::string> devices =
      cluster.devices.empty() ? std::vector{profile.devices.front().device} : cluster.devices;
  const std::int64_t used = std::min<std::int64_t>(std::ssize(devices), stages);
  std::vector<StageDevice> stage_devices;
  for (int stage = 0; stage < stages; ++stage) {
    const int kind = kind_measured_on(profile, devices[stage * used / stages]);
    stage_devices.push_back(
        {.kind = kind,
         .device = stage,
         .memory_limit = static_cast<double>(profile.devices[kind].memory_bytes),
         .link = link,
         .replica_link = link});
  }
  return stage_devices;
}

}  // namespace

PlanReport plan_from_profile(const Profile& profile, Options options, const ClusterSpec& cluster) {
  // The options are checked as for stages on the CPU, of which there can be any number.
  Backend no_gpus;
  options.devices = {"cpu"};
  options.alone = true;
  const int listed = cluster.devices.size() > 1 ? static_cast<int>(cluster.devices.size()) : 0;
  const int given = cluster.device_count > 0 ? cluster.device_count : listed;
  if (!options.auto_stages && !options.auto_replicas && options.stages == 0 &&
      options.balance.empty() && given > 0) {
    options.stages = std::max(given / std::max(options.replicas, 1), 1);
  }
  const std::vector<ResolvedOptions> choices =
      resolve_choices(options, counts_up_to(given > 0 ? given : kDefaultDeviceCount),
                      profile.layer_count(), no_gpus);
  std::vector<Candidate> candidates;
  candidates.reserve(choices.size());
  for (const ResolvedOptions& choice : choices) {
    candidates.push_back(
        candidate_of(choice, cluster.batch_size > 0 ? cluster.batch_size : profile.batch_size,
                     assumed_devices(profile, cluster, choice.placement.stages())));
  }
  const std::vector<CandidateCut> cuts = best_cuts(profile, candidates);
  if (cuts.empty()) {
    refuse_candidates(profile, candidates);
  }
  const CandidateCut& best = cuts.front();
  PlanReport report =
      report_on(options, choices[best.candidate], profile, candidates[best.candidate], best);
  report.plan.devices.clear();
  return report;
}

}  // namespace millrace
