#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace millrace::experiments {

/// Means per sample.
struct Score {
  double loss = 0;
  /// Nothing unless the targets are classes.
  std::optional<double> accuracy{};
};

/// The state of a run at one evaluation.
struct Metrics {
  std::int64_t step = 0;
  std::int64_t samples_seen = 0;
  /// Counts from 1.
  std::int64_t epoch = 0;
  double seconds = 0;
  double lr = 0;
  /// Over the batches since the previous evaluation; nothing if all were skipped.
  std::optional<Score> train{};
  Score test{};
};

inline constexpr std::string_view kMetricsHeader =
    "step,samples_seen,epoch,seconds,lr,train_loss,train_accuracy,test_loss,test_accuracy";
inline constexpr std::string_view kTrainHeader =
    "step,samples_seen,seconds,lr,train_loss,train_accuracy";

/// The state of a run at one of the steps of `--log-every`.
struct TrainRow {
  std::int64_t step = 0;
  std::int64_t samples_seen = 0;
  double seconds = 0;
  double lr = 0;
  /// Over the batches since the previous row; nothing if all were skipped.
  std::optional<Score> train{};
};

/// The first test with at least that accuracy.
std::optional<Metrics> first_to_reach(std::span<const Metrics> tests,
                                      std::optional<double> accuracy);

/// A run's metrics.csv, train.csv and TensorBoard's event file. Each row is flushed at once. Throws
/// Error.
class MetricsLog {
 public:
  /// Starts them anew with these rows, so that none from after a checkpoint appears twice.
  MetricsLog(const std::filesystem::path& folder, std::span<const Metrics> tests,
             std::span<const TrainRow> train_rows = {});

  void append(const Metrics& metrics);
  void append(const TrainRow& row);

 private:
  std::filesystem::path table_;
  std::filesystem::path train_table_;
  std::filesystem::path events_;
};

// TensorBoard's event files: a header, then the records of each row.

/// TensorBoard reads a folder's files in the order of their names, which hold the present time.
std::string event_file_name();
/// Whether it is one of those, and not another program's.
bool is_event_file_name(const std::string& name);
std::string event_file_header();
// Scalars, at the row's step.
std::string event_records(const Metrics& metrics);
std::string event_records(const TrainRow& row);

}  // namespace millrace::experiments
