#pragma once

#include <millrace/balance.h>
#include <millrace/pipeline.h>
#include <millrace/profile.h>

#include <optional>
#include <span>

namespace millrace {

// What `balance()` finds out, and ways to check it by measuring.
//
// Across processes, all ranks call a function that takes a Model, as they do `balance()`, or the
// others call `balance()` in its place. Only rank 0 gets more than the plan.

/// A plan, and what it rests on.
struct PlanReport {
  /// A cut that another runtime would make.
  struct SimpleCut {
    /// "equal layers", "equal parameters" or "forward time".
    std::string strategy{};
    std::vector<int> balance{};
    CostEstimate estimate{};
  };

  Plan plan{};
  /// The given options, with a choice in place of each "auto".
  Options options{};
  /// Corrected by the timed runs, if there were any.
  Profile profile{};
  int batch_size = 1;
  int microbatches = 1;
  /// By stage.
  std::vector<StageDevice> devices{};
  /// Whether stages have to queue for a core or a GPU.
  bool is_crowded = false;
  CostEstimate estimate{};
  std::vector<SimpleCut> simple_cuts{};
  /// The step time that the layers' own times predict, without that correction.
  double profiled_step_seconds = 0;
  int timed_runs = 0;
};

/// Like `balance()`, but it always measures, and enough to plan for other schedules and hardware.
PlanReport profile_and_plan(const Model& model, const Batch& sample, const Options& options);

/// Hardware that is not at hand. Every stage has a device of its own.
struct ClusterSpec {
  /// Each names a kind of device in the profile, by where that was measured. Neighbouring stages
  /// get the same kind if there are too few. Empty: the profile's first.
  std::vector<std::string> devices{};
  // These replace the figures of the profile's slowest link.
  std::optional<double> link_latency{};
  std::optional<double> link_bandwidth{};
  /// 0: the profile's.
  int batch_size = 0;
  /// The devices that `auto_stages` and `auto_replicas` share out. 0: those listed, or else 64.
  int device_count = 0;
};

/// Plans from a profile alone, and runs nothing. The plan names no devices.
PlanReport plan_from_profile(const Profile& profile, Options options, const ClusterSpec& cluster);

struct CutTimings {
  std::vector<int> balance{};
  std::vector<Timing> turns{};
  /// The trace of the last turn, if that was asked for.
  std::string trace{};

  // Medians over the turns.
  [[nodiscard]] double step_seconds() const;
  [[nodiscard]] double stage_seconds(int stage, const Plan& plan) const;

  /// The median of this cut's step time over the other's in the same turn. That holds steady even
  /// when the machine's speed drifts.
  [[nodiscard]] double ratio_to(const CutTimings& other) const;
};

struct BenchmarkOptions {
  int turns = 3;
  /// How long to time each cut in a turn, going by the plan's `step_seconds`.
  double seconds_a_turn = 0.5;
  int fewest_steps = 4;
  bool keeps_trace = false;
};

/// Runs the plan with each of the cuts in turns, on copies of the weights and at a learning rate of
/// 0. Equal cuts share their runs.
std::vector<CutTimings> benchmark_cuts(const Model& model, const Batch& sample, const Plan& plan,
                                       const Options& options,
                                       const std::vector<std::vector<int>>& cuts,
                                       const BenchmarkOptions& benchmark = {});

/// The most bytes that each stage's tensors hold in the first steps of such a run. There is no
/// figure for stages that share a GPU, or across processes. It replaces libtorch's CPU allocator
/// while it runs, so no other thread may use libtorch meanwhile.
std::vector<std::optional<double>> measure_peak_memory(const Model& model, const Batch& sample,
                                                       const Plan& plan, const Options& options);

struct StepTimes {
  std::int64_t steps = 0;
  /// The step time: from one batch's result to the next one's, on average.
  double step_seconds = 0;
  // From the moment that a push is accepted until its result is ready.
  double median_latency = 0;
  double p99_latency = 0;
};

/// Pushes the batches over and over, as fast as the pipeline takes them, and times about `seconds`
/// of the steady state. The pipeline must keep its results and have none left; it ends up drained.
StepTimes time_steps(Pipeline& pipeline, std::span<const Batch> batches, double seconds);

}  // namespace millrace
