#pragma once

#include <millrace/plan.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "experiments/cli/config.h"
#include "experiments/results/metrics.h"
#include "runtime/util/json_fields.h"

namespace millrace::experiments {

enum class Status : std::uint8_t {
  running,
  completed,
  stopped,   ///< by a signal
  diverged,  ///< a loss was NaN or infinite
  failed,    ///< any other error during training
  skipped,   ///< a baseline that does not fit on one device
  absent,    ///< a run of a comparison that was stopped before it began
};

std::string_view name_of(Status status);

/// A speed-up is marked as contended if other programs took more than this share of the CPU time
/// from the run or from its baseline.
inline constexpr double kMostContention = 0.1;

/// One stage's totals over a run, as StageStats counts them.
struct StageTimes {
  double busy_seconds = 0;
  double waiting_seconds = 0;
  std::int64_t graph_replays = 0;
  std::int64_t graph_captures = 0;
};

void each_field(StageTimes& stage, auto field) {
  field("busy_seconds", stage.busy_seconds);
  field("waiting_seconds", stage.waiting_seconds);
  field("graph_replays", stage.graph_replays);
  field("graph_captures", stage.graph_captures, FieldRule().optional());
}

/// The counters of a run, which a resumed run continues.
struct RunState {
  std::int64_t steps = 0;
  /// The number of steps that the run set out to make.
  std::int64_t planned_steps = 0;
  std::int64_t skipped_steps = 0;
  std::int64_t samples_seen = 0;
  double train_seconds = 0;
  /// The part of `train_seconds` that was lost to other programs.
  double contended_seconds = 0;
  /// The compute threads of each stage on the CPU. 0 in a checkpoint of format 1.
  int threads_per_stage = 0;
  ScoreSums since_last_test{};
  ScoreSums since_last_row{};
  /// The score of a window's samples at their first forward pass. It is empty if the run began
  /// under format 1, which did not count them.
  std::optional<ScoreSums> fresh = ScoreSums();
  /// Counted since the cut last changed.
  std::vector<StageTimes> stage_times{};

  /// The first rows of the history, which have moved from the notes to the checkpoint's rows.jsonl.
  struct Archive {
    std::size_t tests = 0;
    std::size_t train_rows = 0;
    std::uint64_t bytes = 0;
    std::uint32_t checksum = 0;
  } archive{};
};

/// The results of one training run. The terminal, summary.json and the report all show this record.
struct Summary {
  Config config{};
  std::string dataset{};
  bool synthetic = false;
  Plan plan{};
  int processes = 1;
  /// The schedule that ran. Under "auto" it is the planner's choice.
  std::string schedule{};
  bool recompute = false;
  int microbatches = 1;
  std::optional<OnlineRule> online{};
  bool trial_steps = false;

  Status status = Status::running;
  /// Why the run did not complete.
  std::string reason{};
  bool ran_out_of_memory = false;
  std::optional<std::int64_t> diverged_at_step{};
  RunState state{};
  std::int64_t test_samples = 0;
  /// The score of the final weights. Empty if the run ended before they were tested.
  std::optional<Score> test{};
  bool weights_saved = false;
  bool checkpoint_saved = false;
  History history{};
  /// The text of timeline.json. It is empty if no step was traced.
  std::string timeline{};

  [[nodiscard]] std::optional<double> samples_per_second() const;
  /// Under `--stream window`, the accuracy on each sample before any training on it.
  [[nodiscard]] std::optional<double> fresh_accuracy() const;
  /// The share of the CPU time that the training wanted and other programs took.
  [[nodiscard]] double contention() const {
    return state.train_seconds > 0 ? state.contended_seconds / state.train_seconds : 0;
  }
  /// The first test that reached `--target-accuracy`.
  [[nodiscard]] std::optional<Metrics> target_reached() const {
    return first_to_reach(history.tests, config.target_accuracy);
  }
  /// Whether other programs slowed the run too much for its speed to be compared.
  [[nodiscard]] bool is_contended() const { return contention() > kMostContention; }
};

/// The results of millrace-compare so far.
struct Comparison {
  /// Starts with "sequential", the baseline.
  std::vector<std::string> schedules{};
  /// The folder names of all planned runs. Each seed's baseline comes before its other runs.
  std::vector<std::string> folders{};
  /// The runs that have ended, in the order of `folders`.
  std::vector<Summary> runs{};

  /// `stopped` if any run was, and `running` while some are missing. Otherwise the status of the
  /// first run that diverged or failed, or else `completed`.
  [[nodiscard]] Status status() const;
  /// The sequential run with the same seed.
  [[nodiscard]] const Summary& baseline_of(const Summary& run) const;
  /// The run's speed divided by its baseline's, if both completed.
  [[nodiscard]] std::optional<double> speed_up(const Summary& run) const;
  /// Whether the run has a speed-up over the baseline, and either of the two was contended.
  [[nodiscard]] bool is_contended(const Summary& run) const;
};

/// The text of summary.json. NaN and infinity are written as null.
std::string to_json(const Summary& summary);
std::string to_json(const Comparison& comparison);

/// The name of a run's folder within a comparison's.
std::string folder_of_run(const Config& config);
/// `Comparison::folders` from the text of a summary.json; empty for any other text.
std::vector<std::string> compared_folders(std::string_view text);

struct Estimate {
  /// Empty if there are no values.
  std::optional<double> mean{};
  /// The mean's standard error. Empty if there are fewer than two values.
  std::optional<double> error{};
};

Estimate estimate_of(std::span<const double> values);

/// The runs of a comparison that differ only in their seed. The estimates count only completed
/// runs. A difference or a speed-up also needs the seed's baseline to have completed.
struct RunGroup {
  std::string schedule{};
  int stages = 1;
  int microbatches = 1;
  int runs = 0;
  int completed = 0;
  Estimate test_accuracy{};
  /// The test accuracy minus the baseline's.
  Estimate difference{};
  Estimate test_loss{};
  Estimate loss_difference{};
  Estimate fresh_accuracy{};
  Estimate speed_up{};
  /// Whether any run's speed-up was contended.
  bool is_contended = false;
};

/// The groups are ordered by schedule, and then by the number of stages.
std::vector<RunGroup> groups_of(const Comparison& comparison);

/// The fields with which every program's summary.json starts: the versions and the status.
Json start_summary(Status status);

/// A chunk of a plan. `layers` points into that plan.
struct PlanChunk {
  int stage;
  std::span<const std::string> layers;
  /// The predicted time for one batch, if the plan has one.
  std::optional<double> seconds;
};

/// The plan must name its layers.
std::vector<PlanChunk> chunks_of(const Plan& plan);

}  // namespace millrace::experiments
