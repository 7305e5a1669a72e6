#pragma once

#include <millrace/pipeline.h>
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
};

std::string_view name_of(Status status);

/// A speed-up is marked if other programs took a greater share than this from either side of it.
inline constexpr double kMostContention = 0.1;

/// How one run went.
struct Summary {
  Config config{};
  std::string dataset{};
  bool synthetic = false;
  Plan plan{};
  int processes = 1;
  /// What ran, which under "auto" is the planner's choice.
  std::string schedule{};
  bool recompute = false;
  int microbatches = 1;
  std::optional<OnlineRule> online{};
  bool trial_steps = false;

  Status status = Status::running;
  /// Why the run did not complete.
  std::string reason{};
  std::optional<std::int64_t> diverged_at_step{};
  std::int64_t steps = 0;
  std::int64_t skipped_steps = 0;
  std::int64_t samples_seen = 0;
  double train_seconds = 0;
  /// The share of the CPU time that the training wanted and other programs took.
  double contention = 0;
  /// Of each stage on the CPU.
  int threads_per_stage = 1;
  std::int64_t test_samples = 0;
  /// Of the final weights; nothing if the run ended before they were tested.
  std::optional<Score> test{};
  /// On a window's samples, each before any training on it.
  std::optional<double> fresh_accuracy{};
  /// The first test that reached `--target-accuracy`.
  std::optional<Metrics> target_reached{};
  bool weights_saved = false;
  bool checkpoint_saved = false;
  std::vector<StageStats> stage_times{};

  [[nodiscard]] std::optional<double> samples_per_second() const;
  /// Whether its speed says more of the machine than of the schedule.
  [[nodiscard]] bool is_contended() const { return contention > kMostContention; }
};

/// How a millrace-compare went, or is going.
struct Comparison {
  /// The baseline's first.
  std::vector<std::string> schedules{};
  /// Of all the runs that it set out to make. Each seed's baseline comes before its other runs.
  std::vector<std::string> folders{};
  /// Those that have ended, in that order.
  std::vector<Summary> runs{};

  /// That of the first run that neither completed nor was skipped, unless one was stopped.
  [[nodiscard]] Status status() const;
  /// The one with the same seed.
  [[nodiscard]] const Summary& baseline_of(const Summary& run) const;
  /// Over the baseline, if both completed.
  [[nodiscard]] std::optional<double> speed_up(const Summary& run) const;
  /// Whether the run has a speed-up over the baseline, and either of the two was contended.
  [[nodiscard]] bool is_contended(const Summary& run) const;
};

/// The text of summary.json.
std::string to_json(const Summary& summary);
std::string to_json(const Comparison& comparison);

/// The name of a run's folder within a comparison's.
std::string folder_of_run(const Config& config);
/// `Comparison::folders` from the text of a summary.json; empty for any other text.
std::vector<std::string> compared_folders(std::string_view text);

struct Estimate {
  /// Nothing without a value.
  std::optional<double> mean{};
  /// The mean's standard error; nothing without two values.
  std::optional<double> error{};
};

Estimate estimate_of(std::span<const double> values);

/// The runs of a comparison that differ only in their seed. Only those that completed count in
/// the estimates; a difference or a speed-up also needs that of the seed's baseline.
struct RunGroup {
  std::string schedule{};
  int stages = 1;
  int microbatches = 1;
  int runs = 0;
  int completed = 0;
  Estimate test_accuracy{};
  /// In accuracy, from the baseline.
  Estimate difference{};
  Estimate test_loss{};
  Estimate loss_difference{};
  Estimate fresh_accuracy{};
  Estimate speed_up{};
  /// Whether any of the speed-ups was.
  bool is_contended = false;
};

/// In the order of the schedules, and of the stages within each.
std::vector<RunGroup> groups_of(const Comparison& comparison);

// What the summary.json of every program has in common. NaN and infinity are written as null.

template <class Value>
Json or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

inline Json or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json stages_json(const std::vector<StageStats>& stages);

/// The versions and the status.
Json start_summary(std::string_view status);

/// The flags of the programs that train on data.
Json training_flags_json(const Config& config);
/// The flags of those that time a model on random input.
Json timing_flags_json(const Config& config);

}  // namespace millrace::experiments
