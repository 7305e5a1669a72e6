#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "experiments/cli/config.h"

namespace millrace::experiments {

/// Keeps other runs out of a folder. The kernel releases the lock however the process ends.
class FolderLock {
 public:
  /// Throws InvalidArgument if another run has the folder.
  explicit FolderLock(const std::filesystem::path& folder);
  ~FolderLock();
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;

 private:
  /// The lock is on a file, because NFS does not share locks on folders between hosts.
  std::filesystem::path file_;
  int descriptor_ = -1;
};

inline constexpr std::string_view kSummaryFile = "summary.json";
inline constexpr std::string_view kMetricsFile = "metrics.csv";
inline constexpr std::string_view kTrainFile = "train.csv";
inline constexpr std::string_view kPlanFile = "plan.json";
inline constexpr std::string_view kProfileFile = "profile.json";
inline constexpr std::string_view kTraceFile = "trace.json";
inline constexpr std::string_view kSpeedupFile = "speedup.csv";
inline constexpr std::string_view kWeightsFile = "model.safetensors";
inline constexpr std::string_view kTimelineFile = "timeline.json";
inline constexpr std::string_view kReportFile = "report.html";
inline constexpr std::string_view kCheckpointFolder = "checkpoint";
/// Lies in the checkpoint's folder.
inline constexpr std::string_view kRowsFile = "rows.jsonl";

bool is_run_file_name(std::string_view name);
bool file_starts_with(const std::filesystem::path& file, std::string_view start);

// What an earlier run has left in a folder.

/// A damaged checkpoint counts too.
bool holds_checkpoint(const std::filesystem::path& folder);
/// Whether a run has completed that many steps, and all its files are still there.
bool holds_completed_run(const std::filesystem::path& folder, std::int64_t steps);
/// Whether a comparison has completed exactly the runs with those folder names.
bool holds_completed_comparison(const std::filesystem::path& folder,
                                const std::vector<std::string>& runs);
/// The text of timeline.json, or an empty one if it cannot be read.
std::string earlier_timeline(const std::filesystem::path& folder);

/// Throws InvalidArgument unless `folder` is writable or can be created. The message names `flag`.
void require_writable(const std::filesystem::path& folder, std::string_view flag = "--out");

/// A program's `--out` folder, locked against other runs while this object lives. Throws
/// InvalidArgument.
class RunFolder {
 public:
  /// Checks the folder and changes nothing. It refuses an earlier run's files without `--overwrite`
  /// or `--resume`. `subfolders` are the folders in which this program will put runs.
  explicit RunFolder(const Config& config, std::vector<std::string> subfolders = {});

  /// Creates `--out`, or else a new folder under runs/ that is named after `model` or `--model`. It
  /// removes an earlier run's files, unless that run is resumed. The files of `--init`, `--plan`
  /// and `--profile` stay until new ones replace them.
  std::filesystem::path claim(const std::string& model = {});

 private:
  void lock(const std::filesystem::path& folder);
  void check();

  Config config_;
  std::vector<std::string> subfolders_;
  /// By canonical path.
  std::map<std::filesystem::path, FolderLock> locks_;
};

/// Throws InvalidArgument if a training in `folder` would replace a file that is not a run's.
void require_room_for_training(const std::filesystem::path& folder);

/// Throws InvalidArgument if `out` holds a checkpoint. Only millrace-train and millrace-compare may
/// overwrite a training run; another program may have got `--overwrite` from a shared config file.
void require_no_training_in(const std::filesystem::path& out);

}  // namespace millrace::experiments
