#pragma once

#include <millrace/plan.h>

#include <optional>
#include <string>
#include <vector>

#include "runtime/comm/world.h"

namespace millrace {

/// Where the workers run. Each stage of each replica has a worker. They are numbered replica by
/// replica, and each process has some consecutive ones.
struct Placement {
  // By worker.
  std::vector<at::Device> devices{};
  std::vector<int> ranks{};

  int threads_per_cpu_stage = 1;
  int replicas = 1;
  int chunks_per_stage = 1;
  bool v_shaped = false;
  /// This process's rank.
  int rank = 0;

  [[nodiscard]] int workers() const { return static_cast<int>(devices.size()); }
  [[nodiscard]] int stages() const { return workers() / replicas; }
  [[nodiscard]] int chunks() const { return stages() * chunks_per_stage; }
  /// The number of processes that have a worker.
  [[nodiscard]] int processes() const { return ranks.back() + 1; }

  [[nodiscard]] int worker_of(int replica, int chunk) const {
    return replica * stages() + stage_of_chunk(chunk, stages(), v_shaped);
  }
  [[nodiscard]] bool is_here(int worker) const { return ranks[worker] == rank; }
  /// The workers in this process: all, or those of one stage.
  [[nodiscard]] std::vector<int> workers_here(std::optional<int> stage = std::nullopt) const;

  /// Whether NCCL sums the stage's gradients inside one process. For that, each replica needs a GPU
  /// of its own there.
  [[nodiscard]] bool all_reduces_in_one_process(int stage, Link link) const;

  [[nodiscard]] int threads_on(at::Device device) const {
    return device.is_cpu() ? threads_per_cpu_stage : 1;
  }
  [[nodiscard]] std::vector<std::string> device_names() const;
};

// These two fill in the devices, the ranks and the threads. `threads` is for all stages on the CPU
// together; 0 stands for what the hardware allows.

Placement place_in_one_process(int workers, const std::vector<at::Device>& devices, int threads);

/// Each process gets one device. The processes of a host share out the GPUs in `devices`, or with
/// `any_gpus` all that they see. Throws InvalidArgument for a mixture of CPU and GPUs.
Placement place_across_ranks(const RankInfos& rank_infos, int workers,
                             const std::vector<at::Device>& devices, bool any_gpus, int threads);

}  // namespace millrace
