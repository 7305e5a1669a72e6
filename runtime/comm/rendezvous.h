#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "runtime/comm/launch.h"
#include "runtime/device/process_group.h"

namespace millrace {

/// The job's TCPStore, once all ranks have come.
class Rendezvous {
 public:
  /// Throws RankLost, naming a rank that has not come within `timeout`, or Error.
  Rendezvous(const Launch& launch, std::chrono::milliseconds timeout);

  /// For a process group of these ranks, in rising order. `name` must be new for them.
  [[nodiscard]] GroupOptions group_options(const std::string& name,
                                           const std::vector<int>& ranks) const;

 private:
  void call_the_roll();
  void answer_the_roll();

  Launch launch_;
  std::chrono::milliseconds timeout_;
  std::shared_ptr<c10d::Store> store_;
  /// Names this start of the job. torchrun's store outlives it, with the keys of earlier ones.
  std::string attempt_;
};

}  // namespace millrace
