#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "experiments/config.h"
#include "experiments/output/folder_lock.h"

namespace millrace::experiments {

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
