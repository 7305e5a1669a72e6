#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "experiments/cli/config.h"

namespace millrace::experiments {

/// Keeps other runs out of a folder. The kernel ends it with the process, however that dies.
class FolderLock {
 public:
  /// Throws InvalidArgument if another run has the folder.
  explicit FolderLock(const std::filesystem::path& folder);
  ~FolderLock();
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;

 private:
  /// A file, because NFS does not share locks on folders between hosts.
  std::filesystem::path file_;
  int descriptor_ = -1;
};

// What `--resume` finds in a folder, by the files' content.

bool file_starts_with(const std::filesystem::path& file, std::string_view start);

/// A phrase for what resuming would destroy among `files`, which are those in `folder` that have a
/// run's names. A comparison's own folder is not a run's.
std::optional<std::string> obstacle_to_resuming(const std::filesystem::path& folder,
                                                std::span<const std::filesystem::path> files,
                                                bool is_a_run);

/// With all the files that it ended with.
bool holds_completed_run(const std::filesystem::path& folder, std::int64_t steps);
bool holds_completed_comparison(const std::filesystem::path& folder,
                                const std::vector<std::string>& runs);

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
/// In that folder.
inline constexpr std::string_view kRowsFile = "rows.jsonl";

bool is_run_file_name(std::string_view name);

/// Throws InvalidArgument, with advice on `flag`, unless `folder` is a writable folder or lies
/// under one in which it can be made.
void require_writable(const std::filesystem::path& folder, std::string_view flag = "--out");

/// A program's `--out`, which no other run can write to while this lives. Throws InvalidArgument.
class RunFolder {
 public:
  /// Refuses one that cannot be a folder, or holds an earlier run without `--overwrite` or
  /// `--resume`. `subfolders` are those in which this program will put runs. Changes nothing.
  explicit RunFolder(const Config& config, std::vector<std::string> subfolders = {});

  /// Creates it, or a new folder under runs/, and removes the files of an earlier run, unless that
  /// is resumed. The `--init`, `--plan` and `--profile` files stay until new ones replace them.
  /// A new folder is named after `model`, where a file has named one in place of `--model`.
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

/// For the programs that do not train, whose `--overwrite` may come from a training's config.
/// Throws InvalidArgument if `out` holds a checkpoint.
void require_no_training_in(const std::filesystem::path& out);

}  // namespace millrace::experiments
