#pragma once

#include <millrace/options.h>
#include <millrace/plan.h>

#include <optional>
#include <vector>

#include "runtime/engine/placement.h"
#include "runtime/schedule/schedule.h"

namespace millrace {

/// What the options and a plan come to, with every default filled in.
///
/// Each stage of each replica has a worker. They are numbered replica by replica.
struct Placement : WorkerDevices {
  const Schedule* schedule = nullptr;
  int replicas = 1;
  int chunks_per_stage = 1;
  int max_in_flight = 1;
  /// Null without a loss.
  const Schedule* trained_by = nullptr;
  /// This process's.
  int rank = 0;

  [[nodiscard]] int workers() const { return static_cast<int>(devices.size()); }
  [[nodiscard]] int stages() const { return workers() / replicas; }
  [[nodiscard]] int chunks() const { return stages() * chunks_per_stage; }
  /// Those that have a worker.
  [[nodiscard]] int processes() const { return ranks.back() + 1; }
  [[nodiscard]] int worker_of(int replica, int chunk) const {
    return replica * stages() + chunk % stages();
  }
  [[nodiscard]] bool is_here(int worker) const { return ranks[worker] == rank; }
  /// All of them, or those of one stage.
  [[nodiscard]] std::vector<int> workers_here(std::optional<int> stage = std::nullopt) const;
  /// Whether there is one process, in which each of the stage's replicas has a GPU of its own and
  /// NCCL may be used.
  [[nodiscard]] bool all_reduces_in_one_process(int stage, Link link) const;
  [[nodiscard]] int threads_on(at::Device device) const {
    return device.is_cpu() ? threads_per_cpu_stage : 1;
  }
  [[nodiscard]] std::vector<std::string> device_names() const;
};

inline constexpr std::string_view kAutoSchedule = "auto";

/// The options with the plan's choice in place of the schedule "auto".
/// Throws InvalidArgument if the plan has none.
Options as_planned(Options options, const Plan& plan);

/// The names of the options' devices, or else of the plan's. Those are for its own replicas in one
/// process; otherwise only their kind holds.
std::vector<std::string> devices_under(const Plan& plan, const Options& options);

/// Why no stage can have CUDA graphs under these options, or null.
const char* graph_obstacle_in(const Options& options);

/// What `Options::chunks` stands for when there is no plan yet.
int default_chunks(const Options& options);

struct BatchSize {
  std::int64_t rows = 0;
  /// More than 1 in a batch of token sequences that has a label for each token.
  std::int64_t samples_per_row = 1;
};

/// What `Options::microbatches` stands for in a training batch of that size. It depends on the
/// stages only under "online".
int microbatches_for(const Options& options, int stages, int replicas, BatchSize size);
/// Likewise in a batch that is only predicted.
inline int microbatches_to_infer(const Options& options, int replicas) {
  return microbatches_for(options, 1, replicas, {replicas});
}
/// Whether "online" predicts an update by running the optimizer on part of its gradient.
bool takes_trial_steps(const Options& options);

/// Without its ties, which follow from the cut.
Topology topology_of(const Options& options, const Placement& placement);

/// The plan's balance may still be empty. Throws InvalidArgument for options that are out of range
/// or do not go together; the message says what would.
Placement resolve(const Options& options, const Plan& plan, int layers, const Backend& backend);

}  // namespace millrace
