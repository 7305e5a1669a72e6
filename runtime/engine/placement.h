#pragma once

#include <vector>

#include "runtime/comm/rank_info.h"
#include "runtime/device/backend.h"

namespace millrace {

/// Where the workers run. Each process holds some consecutive ones.
struct WorkerDevices {
  // By worker.
  std::vector<at::Device> devices{};
  std::vector<int> ranks{};
  int threads_per_cpu_stage = 1;
};

/// `threads` are for all stages on the CPU together; 0 stands for what the hardware allows.
WorkerDevices place_in_one_process(int workers, const std::vector<at::Device>& devices,
                                   int threads);

/// Each process gets one device. The processes of a host share out the GPUs in `devices`, or with
/// `any_gpus` all that they see. Throws InvalidArgument for a mixture of CPU and GPUs.
WorkerDevices place_across_ranks(const RankInfos& rank_infos, int workers,
                                 const std::vector<at::Device>& devices, bool any_gpus,
                                 int threads);

}  // namespace millrace
