#pragma once

#include <vector>

#include "runtime/device/backend.h"
#include "runtime/ranks/roster.h"

namespace millrace {

/// Where the workers run. Each process holds some consecutive ones.
struct Seating {
  // By worker.
  std::vector<at::Device> devices{};
  std::vector<int> ranks{};
  int threads_per_cpu_stage = 1;
};

/// `threads` are for all stages on the CPU together; 0 stands for what the hardware allows.
Seating seat_in_one_process(int workers, const std::vector<at::Device>& devices, int threads);

/// Each process gets one device. The processes of a host share out the GPUs in `devices`, or with
/// `any_gpus` all that they see. Throws InvalidArgument for a mixture of CPU and GPUs.
Seating seat_across(const Roster& roster, int workers, const std::vector<at::Device>& devices,
                    bool any_gpus, int threads);

}  // namespace millrace
