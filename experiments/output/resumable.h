#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// What `--resume` finds in a folder, by the files' content.

namespace millrace::experiments {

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

}  // namespace millrace::experiments
