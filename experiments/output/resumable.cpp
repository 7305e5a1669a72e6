#include "experiments/output/resumable.h"

#include <fmt/format.h>

#include <algorithm>

#include "experiments/output/json.h"
#include "experiments/output/metrics.h"
#include "experiments/output/run_folder.h"
#include "experiments/output/summary.h"
#include "runtime/engine/checkpoint_store.h"
#include "runtime/util/file.h"

namespace millrace::experiments {
namespace {

namespace fs = std::filesystem;

/// Empty unless one of the programs wrote it.
Json summary_in(const fs::path& folder) {
  const fs::path file = folder / kSummaryFile;
  const Json json = fs::is_regular_file(file)
                        ? Json::parse(io::read_file(file), nullptr, /*allow_exceptions=*/false)
                        : Json();
  const bool is_ours =
      json.contains("format_version") && json.contains("version") && json.contains("status");
  return is_ours ? json : Json::object();
}

/// A power cut may leave an empty file.
bool is_foreign(const fs::path& file) {
  if (fs::is_regular_file(file) && fs::is_empty(file)) {
    return false;
  }
  if (file.filename() == kSummaryFile) {
    return summary_in(file.parent_path()).empty();
  }
  return file.filename() == kMetricsFile && !file_starts_with(file, kMetricsHeader);
}

}  // namespace

bool file_starts_with(const fs::path& file, std::string_view start) {
  return fs::is_regular_file(file) && fs::file_size(file) >= start.size() &&
         io::InputFile(file).read(start.size()) == start;
}

std::optional<std::string> obstacle_to_resuming(const fs::path& folder,
                                                std::span<const fs::path> files, bool is_a_run) {
  const auto name = [&](const fs::path& file) { return file.lexically_relative(folder).string(); };
  if (const auto foreign = std::ranges::find_if(files, is_foreign); foreign != files.end()) {
    return fmt::format("a {} that is not from millrace", name(*foreign));
  }
  if (!is_a_run || has_checkpoint(folder / kCheckpointFolder)) {
    return std::nullopt;
  }
  // A run that was killed before its first checkpoint was whole has lost nothing.
  Json summary = summary_in(folder);
  const bool never_saved = summary["checkpoint_saved"] == false;
  for (const fs::path& file : files) {
    if (generation_of(file) > (never_saved ? 1 : 0)) {
      return fmt::format("{} without its checkpoint.json", name(file));
    }
    if (!never_saved || file.filename() == kWeightsFile) {
      return fmt::format("{} but no checkpoint", name(file));
    }
  }
  return std::nullopt;
}

bool holds_completed_run(const fs::path& folder, std::int64_t steps) {
  Json summary = summary_in(folder);
  return summary["status"] == name_of(Status::completed) && summary["steps"] == steps &&
         std::ranges::all_of(std::array{kWeightsFile, kMetricsFile, kPlanFile, kReportFile},
                             [&](std::string_view name) { return fs::exists(folder / name); });
}

bool holds_completed_comparison(const fs::path& folder, const std::vector<std::string>& runs) {
  Json summary = summary_in(folder);
  return summary["status"] == name_of(Status::completed) && summary["folders"] == Json(runs) &&
         fs::exists(folder / kReportFile);
}

}  // namespace millrace::experiments
