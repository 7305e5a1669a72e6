#pragma once

#include <millrace/pipeline.h>

#include <c10/util/FunctionRef.h>

#include <chrono>
#include <deque>
#include <filesystem>
#include <optional>

#include "experiments/cli/console.h"
#include "experiments/results/metrics.h"
#include "experiments/training/batch_loader.h"
#include "experiments/training/planning.h"
#include "runtime/device/cpu.h"

namespace millrace::experiments {

/// Pushes batches into a pipeline, evaluates it and saves checkpoints. It updates the RunState
/// after every step, so the state is right even if an exception ends the run.
class TrainingLoop {
 public:
  /// The pipeline, and the state and the history in `summary`, are where the job starts from.
  /// `loader` is null if the pipeline loads its rows itself.
  TrainingLoop(const Experiment& experiment, const TrainingJob& job,
               const std::filesystem::path& folder, Pipeline& pipeline, BatchLoader* loader,
               Summary& summary);

  /// Returns with a checkpoint saved, after the last step or at a stop signal.
  void run(c10::function_ref<void()> after_saving);
  /// Throws NonFiniteLoss if the run is at its end, and has diverged or learnt next to nothing.
  void require_sound_end() const;
  /// The checkpoint's times plus this pipeline's.
  [[nodiscard]] std::vector<StageTimes> stage_times() const;

 private:
  using Clock = std::chrono::steady_clock;

  struct InFlight {
    at::Tensor targets;
    std::int64_t samples_seen;
    // As in Step.
    std::int64_t first_fresh;
    std::int64_t fresh;
  };

  void push(std::int64_t number, const Step& step);
  void drain();
  void record_ready_results();
  void await_results();
  void record(const Result& result);
  void record_fresh_samples(const Result& result, const InFlight& batch);
  void log_training();
  /// Adds the time since the clock was last read to the training time.
  void charge_time();

  // `steps` have been pushed, of which `step` is the latest.
  [[nodiscard]] bool test_is_due(const Step& step, std::int64_t steps) const;
  [[nodiscard]] bool checkpoint_is_due(const Step& step, std::int64_t steps) const;
  void test(const Step& step);
  void save(c10::function_ref<void()> after_saving);

  const Experiment& experiment_;
  const Config& config_;
  const Options& options_;
  const std::int64_t fewest_steps_between_drains_;
  const std::int64_t log_every_;
  const std::filesystem::path checkpoint_folder_;
  const TrainingFlags flags_;
  Pipeline& pipeline_;
  BatchLoader* loader_;
  std::int64_t samples_per_row_;
  RunState& state_;
  History& history_;
  const std::vector<StageTimes> earlier_stage_times_;
  MetricsLog log_;
  ProgressDisplay display_;
  std::deque<InFlight> in_flight_;
  std::optional<double> first_loss_;
  std::deque<double> recent_losses_;
  std::int64_t drained_at_;
  bool has_pushed_ = false;
  bool reached_target_;
  /// Whether anything has happened since the checkpoint.
  bool unsaved_;
  Clock::time_point clock_read_at_;
  Clock::time_point saved_at_;
  ContentionMeter contention_;
  /// The training time at the meter's last reading.
  double metered_seconds_;
};

}  // namespace millrace::experiments
