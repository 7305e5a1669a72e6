#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <string>
#include <utility>
#include <vector>

// What a results folder holds. Every text is valid UTF-8, and every time is in seconds.

namespace millrace::experiments::report {

/// In place of a number that is absent.
inline constexpr double kUnknown = std::numeric_limits<double>::quiet_NaN();

/// A row of metrics.csv or train.csv.
struct Evaluation {
  double samples = kUnknown;
  double seconds = kUnknown;
  double train_loss = kUnknown;
  double train_accuracy = kUnknown;
  double test_loss = kUnknown;
  double test_accuracy = kUnknown;
};

/// Neighbouring layers on one stage.
struct Chunk {
  std::size_t stage = 0;
  std::vector<std::string> layers{};
};

struct StageFigures {
  std::string device{};
  // For one batch.
  double predicted = kUnknown;
  double measured = kUnknown;
  // Over a whole training run.
  double busy = kUnknown;
  double waiting = kUnknown;

  double predicted_bytes = kUnknown;
  double measured_bytes = kUnknown;
};

/// An action or a transfer.
struct Span {
  std::string name{};
  double start = 0;
  double end = 0;
  double batch = kUnknown;
  double microbatch = kUnknown;
};

/// A stage or a link, with its spans in order of time.
struct Track {
  std::string name{};
  std::vector<Span> spans{};
};

struct RunResult {
  std::string name{};
  /// Of report.css's colours; 0 is the baseline's grey.
  std::size_t colour = 1;
  std::string status{};
  std::string reason{};
  double stage_count = kUnknown;
  double replicas = kUnknown;
  double microbatches = kUnknown;
  double samples = kUnknown;
  double seconds = kUnknown;
  double samples_per_second = kUnknown;
  double speed_up = kUnknown;
  bool speed_up_contended = false;
  double contention = kUnknown;
  double seconds_to_target = kUnknown;
  double test_accuracy = kUnknown;
  double test_loss = kUnknown;
  double fresh_accuracy = kUnknown;
  std::vector<Evaluation> evaluations{};
  std::vector<Evaluation> train_rows{};
  std::vector<Chunk> chunks{};
  std::vector<StageFigures> stages{};
  std::vector<Track> tracks{};
};

/// Over seeds.
struct Mean {
  double value = kUnknown;
  double error = kUnknown;
};

/// The runs of a study that differ only in their seed.
struct GroupResult {
  std::string schedule{};
  /// As in RunResult.
  std::size_t colour = 1;
  double stage_count = kUnknown;
  double microbatches = kUnknown;
  double runs = kUnknown;
  double completed = kUnknown;
  Mean test_accuracy{};
  Mean difference{};
  Mean test_loss{};
  Mean speed_up{};
  bool speed_up_contended = false;
};

/// A cut that millrace-balance tried, and its time for a step.
struct TriedCut {
  std::string name{};
  std::string balance{};
  bool fits = true;
  double predicted = kUnknown;
  double measured = kUnknown;
  /// Its step time over the plan's, as the terminal showed it.
  double slowdown = kUnknown;
};

struct Results {
  enum class Kind : std::uint8_t { training, comparison, study, balance, prediction };

  Kind kind = Kind::training;
  std::string version{};
  std::string model{};
  std::string dataset{};
  bool synthetic = false;
  double batch_size = kUnknown;
  double test_samples = kUnknown;
  double target_accuracy = kUnknown;
  /// The flags that have a value.
  std::vector<std::pair<std::string, std::string>> options{};
  /// One, except in a comparison or a study. Those of a study come without their files.
  std::vector<RunResult> runs{};
  std::vector<GroupResult> groups{};

  // Of millrace-balance.
  double predicted_step = kUnknown;
  double measured_step = kUnknown;
  double bottleneck = kUnknown;
  double idle_share = kUnknown;
  std::vector<TriedCut> cuts{};

  [[nodiscard]] bool has_trained() const {
    return kind == Kind::training || kind == Kind::comparison || kind == Kind::study;
  }
};

/// Throws InvalidArgument if there is no readable summary.json.
Results read_results(const std::filesystem::path& folder);

}  // namespace millrace::experiments::report
