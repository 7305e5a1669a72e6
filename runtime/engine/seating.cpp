#include "runtime/engine/seating.h"

#include <millrace/error.h>

#include <algorithm>
#include <limits>

#include "runtime/device/cpu_quota.h"
#include "runtime/device/devices.h"

namespace millrace {
namespace {

at::Device gpu_of_rank(const Roster& roster, int rank, const std::vector<at::Device>& devices,
                       bool any_gpus) {
  std::vector<at::Device> gpus;
  for (int gpu = 0; any_gpus && gpu < std::max(roster[rank].gpus, 1); ++gpu) {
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
        std::ranges::count(roster.begin(), end, roster[rank].host, &Member::host));
  };
  return spread(gpus, neighbours(roster.end()))[neighbours(roster.begin() + rank)];
}

/// The same for all, since replicas must compute the same bits.
int threads_each(const Roster& roster, const std::vector<int>& ranks) {
  int threads = std::numeric_limits<int>::max();
  for (const int rank : ranks) {
    const auto sharers = std::ranges::count_if(
        ranks, [&](int other) { return roster[other].shares_cores_with(roster[rank]); });
    threads = std::min(threads, roster[rank].cpu_threads / static_cast<int>(sharers));
  }
  return threads;
}

}  // namespace

Seating seat_in_one_process(int workers, const std::vector<at::Device>& devices, int threads) {
  Seating seating{spread(devices, workers), std::vector(workers, 0)};
  const int on_cpu = static_cast<int>(std::ranges::count_if(seating.devices, &at::Device::is_cpu));
  seating.threads_per_cpu_stage =
      std::max(1, (threads > 0 ? threads : usable_cpu_threads()) / std::max(on_cpu, 1));
  return seating;
}

Seating seat_across(const Roster& roster, int workers, const std::vector<at::Device>& devices,
                    bool any_gpus, int threads) {
  const bool on_cpu = std::ranges::any_of(devices, &at::Device::is_cpu);
  if (on_cpu && !std::ranges::all_of(devices, &at::Device::is_cpu)) {
    throw InvalidArgument(
        "across processes, the stages are all on the CPU or all on GPUs; name one kind of device");
  }
  Seating seating;
  const std::int64_t used = std::min<std::int64_t>(std::ssize(roster), workers);
  for (int worker = 0; worker < workers; ++worker) {
    const int rank = seating.ranks.emplace_back(worker * used / workers);
    seating.devices.push_back(on_cpu ? at::Device(at::kCPU)
                                     : gpu_of_rank(roster, rank, devices, any_gpus));
  }
  seating.threads_per_cpu_stage =
      std::max(1, threads > 0 ? threads / workers : threads_each(roster, seating.ranks));
  return seating;
}

}  // namespace millrace
