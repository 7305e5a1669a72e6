#pragma once

#include <algorithm>
#include <string>
#include <vector>

namespace millrace {

/// What a process has to work with.
struct RankInfo {
  std::string host{};
  /// Equal for processes that may run on the same cores of their host.
  std::string cores{};
  int cpu_threads = 1;
  int gpus = 0;
  int pid = 0;

  [[nodiscard]] bool shares_cores_with(const RankInfo& other) const {
    return host == other.host && cores == other.cores;
  }
};

/// By rank.
using RankInfos = std::vector<RankInfo>;

}  // namespace millrace
