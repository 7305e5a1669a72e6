#include "runtime/device/cpu_quota.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <string>
#include <thread>

namespace millrace {
namespace {

namespace fs = std::filesystem;

std::optional<int> quota_of_group(const fs::path& group) {
  // No limit is written "max" in version 2, which reads as 0, and -1 in version 1.
  double quota = 0;
  double period = 0;
  if (std::ifstream limit(group / "cpu.max"); limit) {
    limit >> quota >> period;
  } else {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) {
    return std::nullopt;
  }
  return static_cast<int>(std::ceil(quota / period));
}

std::optional<std::int64_t> memory_of_group(const fs::path& group) {
  std::int64_t bytes = 0;
  std::ifstream(group / "memory.max") >> bytes;
  if (bytes == 0) {
    std::ifstream(group / "memory.limit_in_bytes") >> bytes;
  }
  return bytes > 0 ? std::optional(bytes) : std::nullopt;
}

template <class Limit>
std::optional<Limit> tightest(const fs::path& root, std::optional<Limit> (*read)(const fs::path&)) {
  std::optional<Limit> least;
  std::ifstream groups(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string path;
  while (std::getline(groups, id, ':') && std::getline(groups, controllers, ':') &&
         std::getline(groups, path)) {
    // Any ancestor may set the limit; in a container, only the topmost may be visible.
    for (fs::path group = fs::path(path).relative_path();; group = group.parent_path()) {
      if (const auto limit = read(root / "sys/fs/cgroup" / controllers / group)) {
        least = std::min(*limit, least.value_or(*limit));
      }
      if (group.empty()) {
        break;
      }
    }
  }
  return least;
}

}  // namespace

std::optional<int> cpu_quota(const fs::path& root) { return tightest(root, quota_of_group); }

std::int64_t usable_host_memory(const fs::path& root) {
  const std::int64_t installed = std::int64_t{::sysconf(_SC_PHYS_PAGES)} * ::sysconf(_SC_PAGESIZE);
  return std::min(installed, tightest(root, memory_of_group).value_or(installed));
}

std::string allowed_cores() {
  std::string cores;
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
    for (int core = 0; core < CPU_SETSIZE; ++core) {
      cores += CPU_ISSET(core, &allowed) ? std::to_string(core) + " " : "";
    }
  }
  return cores;
}

int usable_cpu_threads() {
  cpu_set_t allowed;
  const int cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                        ? CPU_COUNT(&allowed)
                        : static_cast<int>(std::thread::hardware_concurrency());
  return std::max(1, std::min(cores, cpu_quota().value_or(cores)));
}

}  // namespace millrace
