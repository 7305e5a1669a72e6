#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace millrace::experiments {

/// The mean loss and accuracy per sample.
struct Score {
  double loss = 0;
  /// Empty unless the targets are classes.
  std::optional<double> accuracy{};
};

/// Adds up the results of batches.
struct ScoreSums {
  /// What the mean loss divides by: the labels that are not ignored, or else the rows.
  std::int64_t samples = 0;
  double total_loss = 0;
  /// The number of class labels, which accuracy divides by. A sample may have several, or none.
  std::int64_t labels = 0;
  std::int64_t correct = 0;

  /// Empty if no batch was added.
  [[nodiscard]] std::optional<Score> score() const;
};

/// A row of metrics.csv, which is written at each evaluation.
struct Metrics {
  std::int64_t step = 0;
  std::int64_t samples_seen = 0;
  /// Counts from 1.
  std::int64_t epoch = 0;
  double seconds = 0;
  double lr = 0;
  /// The score of the batches since the previous evaluation. Empty if all were skipped.
  std::optional<Score> train{};
  Score test{};
};

inline constexpr std::string_view kMetricsHeader =
    "step,samples_seen,epoch,seconds,lr,train_loss,train_accuracy,test_loss,test_accuracy";
inline constexpr std::string_view kTrainHeader =
    "step,samples_seen,seconds,lr,train_loss,train_accuracy";

/// A row of train.csv, which is written every `--log-every` steps.
struct TrainRow {
  std::int64_t step = 0;
  std::int64_t samples_seen = 0;
  double seconds = 0;
  double lr = 0;
  /// The score of the batches since the previous row. Empty if all were skipped.
  std::optional<Score> train{};
};

/// The rows of a run's metrics.csv and train.csv.
struct History {
  std::vector<Metrics> tests{};
  std::vector<TrainRow> train_rows{};
};

/// The first test whose accuracy is at least `accuracy`.
std::optional<Metrics> first_to_reach(std::span<const Metrics> tests,
                                      std::optional<double> accuracy);

/// Writes a run's metrics.csv, train.csv and TensorBoard event file, and flushes each row at once.
/// Throws Error.
class MetricsLog {
 public:
  /// Rewrites the files from `history`, so that a resumed run does not log any row twice.
  MetricsLog(const std::filesystem::path& folder, const History& history);

  void append(const Metrics& metrics);
  void append(const TrainRow& row);

 private:
  std::filesystem::path table_;
  std::filesystem::path train_table_;
  std::filesystem::path events_;
};

// TensorBoard's event files: a header, then the records of each row.

/// The name holds the current time, because TensorBoard reads files in the order of their names.
std::string event_file_name();
/// Whether the name is from `event_file_name`, and not another program's event file.
bool is_event_file_name(const std::string& name);
std::string event_file_header();
// These encode a row's values as scalars at its step.
std::string event_records(const Metrics& metrics);
std::string event_records(const TrainRow& row);

}  // namespace millrace::experiments
