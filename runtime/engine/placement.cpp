#include "runtime/engine/placement.h"

#include <millrace/error.h>

#include <algorithm>
#include <limits>
#include <set>

#include "runtime/device/cpu.h"
#include "runtime/device/devices.h"

namespace millrace {
namespace {

at::Device gpu_of_rank(const RankInfos& rank_infos, int rank,
                       const std::vector<at::Device>& devices, bool any_gpus) {
  std::vector<at::Device> gpus;
  for (int gpu = 0; any_gpus && gpu < std::max(rank_infos[rank].gpus, 1); ++gpu) {
    gpus.emplace_back(at::kCUDA, static_cast<at::DeviceIndex>(gpu));
  }
  // A plan names a device once for each of its stages, and again for each host.
  for (const at::Device device : any_gpus ? std::vector<at::Device>() : devices) {
    if (std::ranges::count(gpus, device) == 0) {
      gpus.push_back(device);
    }
  }
  const auto neighbours = [&](auto end) {
    return static_cast<int>(
        std::ranges::count(rank_infos.begin(), end, rank_infos[rank].host, &RankInfo::host));
  };
  return spread(gpus, neighbours(rank_infos.end()))[neighbours(rank_infos.begin() + rank)];
}

/// The same for all, since replicas must compute the same bits.
int threads_each(const RankInfos& rank_infos, const std::vector<int>& ranks) {
  int threads = std::numeric_limits<int>::max();
  for (const int rank : ranks) {
    const auto sharers = std::ranges::count_if(
        ranks, [&](int other) { return rank_infos[other].shares_cores_with(rank_infos[rank]); });
    threads = std::min(threads, rank_infos[rank].cpu_threads / static_cast<int>(sharers));
  }
  return threads;
}

}  // namespace

Placement place_in_one_process(int workers, const std::vector<at::Device>& devices, int threads) {
  Placement placement{spread(devices, workers), std::vector(workers, 0)};
  const int on_cpu =
      static_cast<int>(std::ranges::count_if(placement.devices, &at::Device::is_cpu));
  placement.threads_per_cpu_stage =
      std::max(1, (threads > 0 ? threads : usable_cpu_threads()) / std::max(on_cpu, 1));
  return placement;
}

Placement place_across_ranks(const RankInfos& rank_infos, int workers,
                             const std::vector<at::Device>& devices, bool any_gpus, int threads) {
  const bool on_cpu = std::ranges::any_of(devices, &at::Device::is_cpu);
  if (on_cpu && !std::ranges::all_of(devices, &at::Device::is_cpu)) {
    throw InvalidArgument(
        "across processes, the stages are all on the CPU or all on GPUs; name one kind of device");
  }
  Placement placement;
  const std::int64_t used = std::min<std::int64_t>(std::ssize(rank_infos), workers);
  for (int worker = 0; worker < workers; ++worker) {
    const int rank = placement.ranks.emplace_back(worker * used / workers);
    placement.devices.push_back(on_cpu ? at::Device(at::kCPU)
                                       : gpu_of_rank(rank_infos, rank, devices, any_gpus));
  }
  placement.threads_per_cpu_stage =
      std::max(1, threads > 0 ? threads / workers : threads_each(rank_infos, placement.ranks));
  return placement;
}

std::vector<int> Placement::workers_here(std::optional<int> stage) const {
  std::vector<int> here;
  for (int worker = stage.value_or(0); worker < workers(); worker += stage ? stages() : 1) {
    if (is_here(worker)) {
      here.push_back(worker);
    }
  }
  return here;
}

bool Placement::all_reduces_in_one_process(int stage, Link link) const {
  std::set<int> gpus;
  for (int replica = 0; replica < replicas; ++replica) {
    if (const at::Device device = devices[worker_of(replica, stage)]; !device.is_cpu()) {
      gpus.insert(device.index());
    }
  }
  return replicas > 1 && processes() == 1 && link != Link::copy && std::ssize(gpus) == replicas;
}

std::vector<std::string> Placement::device_names() const {
  std::vector<std::string> names;
  names.reserve(devices.size());
  for (const at::Device device : devices) {
    names.push_back(device.str());
  }
  return names;
}

}  // namespace millrace
