#include "runtime/engine/placement.h"

#include <millrace/error.h>

#include <algorithm>
#include <limits>

#include "runtime/device/cpu_quota.h"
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

WorkerDevices place_in_one_process(int workers, const std::vector<at::Device>& devices,
                                   int threads) {
  WorkerDevices where{spread(devices, workers), std::vector(workers, 0)};
  const int on_cpu = static_cast<int>(std::ranges::count_if(where.devices, &at::Device::is_cpu));
  where.threads_per_cpu_stage =
      std::max(1, (threads > 0 ? threads : usable_cpu_threads()) / std::max(on_cpu, 1));
  return where;
}

WorkerDevices place_across_ranks(const RankInfos& rank_infos, int workers,
                                 const std::vector<at::Device>& devices, bool any_gpus,
                                 int threads) {
  const bool on_cpu = std::ranges::any_of(devices, &at::Device::is_cpu);
  if (on_cpu && !std::ranges::all_of(devices, &at::Device::is_cpu)) {
    throw InvalidArgument(
        "across processes, the stages are all on the CPU or all on GPUs; name one kind of device");
  }
  WorkerDevices where;
  const std::int64_t used = std::min<std::int64_t>(std::ssize(rank_infos), workers);
  for (int worker = 0; worker < workers; ++worker) {
    const int rank = where.ranks.emplace_back(worker * used / workers);
    where.devices.push_back(on_cpu ? at::Device(at::kCPU)
                                   : gpu_of_rank(rank_infos, rank, devices, any_gpus));
  }
  where.threads_per_cpu_stage =
      std::max(1, threads > 0 ? threads / workers : threads_each(rank_infos, where.ranks));
  return where;
}

}  // namespace millrace
