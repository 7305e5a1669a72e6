#include "runtime/device/cpu.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>
#include <sstream>
#include <string>
#include <thread>
#include <utility>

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

ThreadTimes thread_times(const std::filesystem::path& folder) {
  ThreadTimes nanoseconds;
  std::ifstream(folder / "schedstat") >> nanoseconds.running >> nanoseconds.waiting;
  return {nanoseconds.running / 1e9, nanoseconds.waiting / 1e9};
}

ContentionMeter::ContentionMeter(std::vector<int> pids, std::filesystem::path root)
    : pids_(std::move(pids)), proc_(std::move(root /= "proc")), last_(read()) {}

ContentionMeter::Reading ContentionMeter::read() const {
  Reading reading;
  for (const int pid : pids_) {
    std::error_code ended;
    for (std::filesystem::directory_iterator thread(proc_ / std::to_string(pid) / "task", ended);
         !ended && thread != std::filesystem::directory_iterator(); thread.increment(ended)) {
      reading.threads[*thread] = thread_times(*thread);
    }
  }

  const std::string cores = " " + allowed_cores();
  const auto ticks_a_second = static_cast<double>(::sysconf(_SC_CLK_TCK));
  std::ifstream statistics(proc_ / "stat");
  for (std::string line; std::getline(statistics, line) && line.starts_with("cpu");) {
    std::istringstream words(line);
    std::string name;
    std::array<double, 8> ticks{};
    words >> name;
    for (double& each : ticks) {
      words >> each;
    }
    if (cores.find(" " + name.substr(3) + " ") != std::string::npos) {
      const auto [user, nice, system, idle, io_wait, interrupts, soft_interrupts, steal] = ticks;
      reading.busy += (user + nice + system) / ticks_a_second;
      reading.stolen += steal / ticks_a_second;
    }
  }
  return reading;
}

double ContentionMeter::take_share() {
  Reading before = std::exchange(last_, read());
  ThreadTimes own;
  for (const auto& [thread, now] : last_.threads) {
    own.running += std::max(now.running - before.threads[thread].running, 0.0);
    own.waiting += std::max(now.waiting - before.threads[thread].waiting, 0.0);
  }
  if (own.running == 0) {
    return 0;
  }
  const double busy = std::max(last_.busy - before.busy, own.running);
  const double lost = std::min(own.waiting, busy - own.running) +
                      (last_.stolen - before.stolen) * own.running / busy;
  return lost / (own.running + lost);
}

}  // namespace millrace
