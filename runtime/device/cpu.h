#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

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

// How much the cores are shared, from Linux's scheduler statistics. A kernel without those shows
// no sharing.

struct ThreadTimes {
  double running = 0;
  /// Ready to run, but without a core.
  double waiting = 0;
};

/// In seconds, of the thread with that folder in /proc.
ThreadTimes thread_times(const std::filesystem::path& folder = "/proc/thread-self");

/// Measures how much of the CPU time that some processes wanted went to other programs.
class ContentionMeter {
 public:
  /// `root` holds `proc`.
  explicit ContentionMeter(std::vector<int> pids, std::filesystem::path root = "/");

  /// From 0 to 1, since the last call or the start. Waiting for each other does not count, and
  /// neither does work of others on cores that these processes left idle.
  double take_share();

 private:
  struct Reading {
    std::map<std::filesystem::path, ThreadTimes> threads{};
    // Of the cores that this process may use.
    double busy = 0;
    /// By the hypervisor.
    double stolen = 0;
  };

  [[nodiscard]] Reading read() const;

  std::vector<int> pids_;
  std::filesystem::path proc_;
  Reading last_;
};

}  // namespace millrace
