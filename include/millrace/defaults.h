#pragma once

#include <millrace/options.h>
#include <millrace/plan.h>

#include <optional>

namespace millrace {

// What the defaults in Options come to, for a program that wants to show or store them.

/// The value of `Options::schedule` that leaves the choice to `balance()`.
inline constexpr std::string_view kAutoSchedule = "auto";

inline constexpr int kDefaultCpuStages = 2;
/// Under the exact pipelined schedules.
inline constexpr int kDefaultMicrobatches = 4;
inline constexpr int kDefaultInterleavedChunks = 2;
/// For `ClusterSpec::device_count`.
inline constexpr int kDefaultDeviceCount = 64;

struct BatchSize {
  std::int64_t rows = 0;
  /// More than 1 in a batch of token sequences that has a label for each token.
  std::int64_t samples_per_row = 1;
};

/// The size that decides the default number of micro-batches. It has 0 rows if the input's tensors
/// differ in dimension 0.
BatchSize size_to_split(const Batch& batch);

/// What `Options::microbatches` stands for in a training batch of that size.
int microbatches_for(const Options& options, int stages, int replicas, BatchSize size);

/// What `Options::chunks` stands for when there is no plan yet.
int default_chunks(const Options& options);

/// What `Options::devices` stands for under a plan. The plan's devices hold only for its own number
/// of replicas in one process; otherwise this gives just their kind.
std::vector<std::string> devices_under(const Plan& plan, const Options& options, int processes);

/// How a pipeline would run.
struct Settings {
  int stages = 1;
  int replicas = 1;
  // One for each stage, replica by replica.
  std::vector<std::string> devices{};
  std::vector<int> ranks{};
  int threads_per_cpu_stage = 1;
  int microbatches = 1;
  /// Only under "online".
  std::optional<OnlineRule> online{};
  bool takes_trial_steps = false;
};

/// The settings for training batches of that size. The plan must name its layers, but its balance
/// may be empty. Throws InvalidArgument for options that a Pipeline would refuse.
Settings resolve_options(const Plan& plan, const Options& options, BatchSize size = {});

}  // namespace millrace
