#include "experiments/results/run_folder.h"

#include <millrace/checkpoint.h>
#include <millrace/error.h>

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <ctime>
#include <span>
#include <system_error>
#include <vector>

#include "experiments/cli/console.h"
#include "experiments/results/metrics.h"
#include "experiments/results/summary.h"
#include "runtime/util/file.h"

namespace millrace::experiments {
namespace {

namespace fs = std::filesystem;

bool is_readable_file(const fs::path& file) {
  return ::access(file.c_str(), R_OK) == 0 && fs::is_regular_file(file);
}

bool is_still_named(int descriptor, const std::filesystem::path& file) {
  struct stat held = {};
  struct stat named = {};
  return ::fstat(descriptor, &held) == 0 && ::stat(file.c_str(), &named) == 0 &&
         held.st_ino == named.st_ino;
}

/// The summary.json of an earlier run. It is an empty object unless a millrace program wrote it.
Json summary_in(const fs::path& folder) {
  const fs::path file = folder / kSummaryFile;
  const Json json = fs::is_regular_file(file)
                        ? Json::parse(io::read_file(file), nullptr, /*allow_exceptions=*/false)
                        : Json();
  const bool is_ours =
      json.contains("format_version") && json.contains("version") && json.contains("status");
  return is_ours ? json : Json::object();
}

/// Whether another program wrote the file. An empty file may be ours, left by a power cut.
bool is_foreign(const fs::path& file) {
  if (fs::is_regular_file(file) && fs::is_empty(file)) {
    return false;
  }
  if (file.filename() == kSummaryFile) {
    return summary_in(file.parent_path()).empty();
  }
  return file.filename() == kMetricsFile && !file_starts_with(file, kMetricsHeader);
}

/// The summary is last, so that it still describes whatever an interrupted clean-up leaves.
constexpr std::array kRunFiles{kWeightsFile, kMetricsFile, kTrainFile,    kPlanFile,
                               kProfileFile, kTraceFile,   kTimelineFile, kReportFile,
                               kSpeedupFile, kSummaryFile};

[[noreturn]] void refuse(const fs::path& path, std::string_view cause,
                         std::string_view flag = "--out") {
  throw InvalidArgument(
      fmt::format("cannot write results to {}: {}; give another {}", path.string(), cause, flag));
}

std::vector<fs::path> paths_in(const fs::path& out, std::span<const std::string> names) {
  std::vector<fs::path> paths;
  for (const std::string& name : names) {
    paths.push_back(out / name);
  }
  return paths;
}

/// The folders that an earlier comparison's summary lists. Nothing else tells them from the user's
/// own folders of the same names.
std::vector<fs::path> folders_of_earlier_comparison(const fs::path& out) {
  if (!is_readable_file(out / kSummaryFile)) {
    return {};
  }
  return paths_in(out, compared_folders(io::read_file(out / kSummaryFile)));
}

/// The folders of the earlier runs and of the new ones, and then `out` itself.
std::vector<fs::path> run_folders(const fs::path& out, std::span<const std::string> subfolders) {
  std::vector<fs::path> folders = folders_of_earlier_comparison(out);
  const std::vector<fs::path> wanted = paths_in(out, subfolders);
  folders.insert(folders.end(), wanted.begin(), wanted.end());
  folders.push_back(out);
  return folders;
}

/// Event files, and what is left of a write that was killed.
std::vector<fs::path> files_of_varying_name(const fs::path& folder) {
  std::vector<fs::path> files;
  std::error_code ignored;
  for (const fs::path& file : fs::directory_iterator(folder, ignored)) {
    const std::string name = io::intended_name(file);
    if (is_event_file_name(name) ||
        (name != file.filename() && std::ranges::count(kRunFiles, name) > 0)) {
      files.push_back(file);
    }
  }
  return files;
}

/// Whether train.csv is another program's. Many data sets have a file of that name.
bool has_foreign_train_file(const fs::path& folder) {
  return fs::exists(fs::symlink_status(folder / kTrainFile)) &&
         !file_starts_with(folder / kTrainFile, kTrainHeader);
}

std::vector<fs::path> earlier_files(const fs::path& folder) {
  std::vector<fs::path> files = checkpoint_files(folder / kCheckpointFolder);
  if (fs::exists(folder / kCheckpointFolder / kRowsFile)) {
    files.push_back(folder / kCheckpointFolder / kRowsFile);
  }
  std::ranges::copy(files_of_varying_name(folder), std::back_inserter(files));
  for (const std::string_view name : kRunFiles) {
    if (fs::exists(fs::symlink_status(folder / name)) &&
        !(name == kTrainFile && has_foreign_train_file(folder))) {
      files.push_back(folder / name);
    }
  }
  return files;
}

bool is_input(const fs::path& file, const Config& config) {
  std::error_code ignored;
  return fs::equivalent(file, config.init, ignored) || fs::equivalent(file, config.plan, ignored) ||
         fs::equivalent(file, config.profile, ignored);
}

void remove_if_empty(const fs::path& folder) {
  if (fs::is_directory(fs::symlink_status(folder)) && fs::is_empty(folder)) {
    fs::remove(folder);
  }
}

/// Names what resuming would destroy among `files`, which are the results in `folder`. `is_a_run`
/// is false for a comparison's own folder, which has no checkpoint.
std::optional<std::string> obstacle_to_resuming(const fs::path& folder,
                                                std::span<const fs::path> files, bool is_a_run) {
  const auto name = [&](const fs::path& file) { return file.lexically_relative(folder).string(); };
  if (const auto foreign = std::ranges::find_if(files, is_foreign); foreign != files.end()) {
    return fmt::format("a {} that is not from millrace", name(*foreign));
  }
  if (!is_a_run || holds_checkpoint(folder)) {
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

/// `--resume` starts afresh where there is no checkpoint. This refuses if that would destroy
/// results.
void check_resumable(const Config& config, std::span<const std::string> subfolders) {
  const auto refuse_other = [&](std::string_view what) {
    throw InvalidArgument(fmt::format(
        "cannot resume in {}: it holds {}; give another --out, or --overwrite in place of --resume",
        config.out.string(), what));
  };
  const fs::path& out = config.out;
  const std::vector<fs::path> compared = folders_of_earlier_comparison(out);
  const std::vector<fs::path> wanted = paths_in(out, subfolders);
  const bool holds_comparison = !compared.empty() || std::ranges::any_of(wanted, holds_checkpoint);
  if (subfolders.empty() ? holds_comparison : !holds_comparison && !earlier_files(out).empty()) {
    refuse_other("the results of another program");
  }
  for (const fs::path& folder : compared) {
    if (std::ranges::count(wanted, folder) == 0 && !earlier_files(folder).empty()) {
      refuse_other(fmt::format("a run of {}, which --schedule, --stages or --seeds leaves out",
                               folder.filename().string()));
    }
  }
  for (const fs::path& folder : run_folders(out, subfolders)) {
    std::vector<fs::path> files = earlier_files(folder);
    std::erase_if(files, [&](const fs::path& file) {
      return is_input(file, config) || io::intended_name(file) != file.filename();
    });
    const bool is_a_run = folder != out || subfolders.empty();
    if (const std::optional<std::string> what = obstacle_to_resuming(folder, files, is_a_run)) {
      refuse_other(folder == out ? *what
                                 : fmt::format("in {}, {}", folder.filename().string(), *what));
    }
  }
}

std::string local_time() {
  const std::time_t now = std::time(nullptr);
  std::tm fields{};
  ::localtime_r(&now, &fields);
  std::array<char, 32> text{};
  return {text.data(), std::strftime(text.data(), text.size(), "%Y%m%d-%H%M%S", &fields)};
}

fs::path create_new_folder(const fs::path& model) {
  fs::create_directories("runs");
  const std::string name = fmt::format("runs/{}-{}", local_time(), model.stem().string());
  // Of several runs that start in one second, only one can create each name.
  fs::path folder = name;
  for (int attempt = 2; !fs::create_directory(folder); ++attempt) {
    folder = fmt::format("{}-{}", name, attempt);
  }
  return folder;
}

}  // namespace

FolderLock::FolderLock(const std::filesystem::path& folder) : file_(folder / ".millrace.lock") {
  while (true) {
    descriptor_ = ::open(file_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (descriptor_ < 0) {
      throw std::filesystem::filesystem_error("", file_, {errno, std::generic_category()});
    }
    if (::flock(descriptor_, LOCK_EX | LOCK_NB) != 0) {
      if (errno == EWOULDBLOCK) {
        ::close(descriptor_);
        throw InvalidArgument(fmt::format(
            "another run is writing to {}; wait for it, or give another --out", folder.string()));
      }
      print_warning(
          fmt::format("the file system of {} has no locks, so nothing keeps a second run out",
                      folder.string()));
      return;
    }
    // A run that was just ending may have removed the file that this one opened.
    if (is_still_named(descriptor_, file_)) {
      return;
    }
    ::close(descriptor_);
  }
}

FolderLock::~FolderLock() {
  ::unlink(file_.c_str());
  ::close(descriptor_);
}

bool file_starts_with(const fs::path& file, std::string_view start) {
  return fs::is_regular_file(file) && fs::file_size(file) >= start.size() &&
         io::InputFile(file).read(start.size()) == start;
}

bool holds_checkpoint(const fs::path& folder) { return has_checkpoint(folder / kCheckpointFolder); }

std::string earlier_timeline(const fs::path& folder) {
  const fs::path file = folder / kTimelineFile;
  return is_readable_file(file) ? io::read_file(file) : "";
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

bool is_run_file_name(std::string_view name) { return std::ranges::count(kRunFiles, name) > 0; }

void require_writable(const fs::path& folder, std::string_view flag) {
  fs::path existing = fs::absolute(folder);
  while (!fs::exists(fs::symlink_status(existing))) {
    existing = existing.parent_path();
  }
  if (!fs::is_directory(existing)) {
    refuse(folder, fmt::format("{} is not a folder", existing.string()), flag);
  }
  if (::access(existing.c_str(), W_OK | X_OK) != 0) {
    refuse(folder, std::generic_category().message(errno), flag);
  }
}

RunFolder::RunFolder(const Config& config, std::vector<std::string> subfolders)
    : config_(config), subfolders_(std::move(subfolders)) {
  try {
    check();
  } catch (const fs::filesystem_error& error) {
    refuse(error.path1(), error.code().message());
  }
}

fs::path RunFolder::claim(const std::string& model) try {
  if (config_.out.empty()) {
    fs::path folder = create_new_folder(model.empty() ? config_.model : model);
    lock(folder);
    return folder;
  }
  const bool was_there = !locks_.empty();
  fs::create_directories(config_.out);
  check();  // Another run may have come here during profiling.
  if (config_.resume && !was_there && !earlier_files(config_.out).empty()) {
    refuse(config_.out, "another run has just written there");
  }
  for (const fs::path& folder : run_folders(config_.out, subfolders_)) {
    const std::vector<fs::path> leftovers = leftovers_in(folder / kCheckpointFolder);
    for (const fs::path& file : earlier_files(folder)) {
      const bool is_unfinished = io::intended_name(file) != file.filename() ||
                                 std::ranges::count(leftovers, file) > 0 ||
                                 (generation_of(file) > 0 && !has_checkpoint(file.parent_path()));
      if ((is_unfinished || !config_.resume) && !is_input(file, config_)) {
        fs::remove(file);
      }
    }
    remove_if_empty(folder / kCheckpointFolder);
    if (folder != config_.out && fs::is_directory(folder)) {
      locks_.erase(fs::canonical(folder));
      remove_if_empty(folder);
    }
  }
  return config_.out;
} catch (const fs::filesystem_error& error) {
  refuse(error.path1(), error.code().message());
}

void RunFolder::lock(const fs::path& folder) {
  if (fs::is_directory(folder)) {
    locks_.try_emplace(fs::canonical(folder), folder);
  }
}

void RunFolder::check() {
  const fs::path& out = config_.out;
  if (out.empty()) {
    require_writable("runs");
    return;
  }
  require_writable(out);
  lock(out);
  // A comparison holds only its own lock while it runs, which then stands for its subfolders.
  const fs::path whole = (fs::weakly_canonical(fs::absolute(out)) / "").parent_path();
  if (std::ranges::count(folders_of_earlier_comparison(whole.parent_path()), whole) > 0) {
    lock(whole.parent_path());
  }
  for (const fs::path& folder : run_folders(out, subfolders_)) {
    require_writable(folder);
    lock(folder);
    for (const fs::path& file : earlier_files(folder)) {
      if (fs::is_directory(fs::symlink_status(file))) {
        refuse(out, fmt::format("{} is a folder", file.string()));
      }
      if (!config_.overwrite && !config_.resume) {
        throw InvalidArgument(fmt::format(
            "{} holds an earlier run ({}); give another --out, {}or --overwrite to replace it",
            out.string(), file.lexically_relative(out).string(),
            holds_checkpoint(folder) ? "--resume to go on with it, " : ""));
      }
    }
  }
  std::ranges::for_each(paths_in(out, subfolders_), require_room_for_training);
  if (config_.resume) {
    check_resumable(config_, subfolders_);
  }
}

void require_room_for_training(const fs::path& folder) {
  if (!folder.empty() && has_foreign_train_file(folder)) {
    refuse(folder, fmt::format("its {} is not from millrace, and would be replaced", kTrainFile));
  }
}

void require_no_training_in(const fs::path& out) {
  for (const fs::path& folder : out.empty() ? std::vector<fs::path>() : run_folders(out, {})) {
    if (holds_checkpoint(folder)) {
      refuse(
          out,
          "it holds a training run, which only millrace-train and millrace-compare may overwrite");
    }
  }
}

}  // namespace millrace::experiments
