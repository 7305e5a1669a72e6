#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace millrace {

/// The cores' worth of time that this process's control groups allow it, rounded up; nothing if
/// they set no limit. `root` holds `proc` and `sys`.
std::optional<int> cpu_quota(const std::filesystem::path& root = "/");

/// The numbers of the cores that CPU affinity allows, as text.
std::string allowed_cores();

/// What CPU affinity and that quota allow.
int usable_cpu_threads();

/// The bytes that are installed, or that the control groups allow.
std::int64_t usable_host_memory(const std::filesystem::path& root = "/");

}  // namespace millrace
