#pragma once

#include <thread>

#include "experiments/cli/command_line.h"
#include "runtime/comm/control_channel.h"

namespace millrace::experiments {

/// This process's part in a job of several. While it lives, a stop signal to another rank reaches
/// rank 0, and a process that is still there some seconds after a rank was lost ends by force.
class Membership {
 public:
  /// For all ranks at once. Throws InvalidArgument, naming a flag in which they differ.
  Membership(World& world, Program program, const Config& config);
  Membership(const Membership&) = delete;
  Membership& operator=(const Membership&) = delete;

  ControlChannel& channel() { return channel_; }

 private:
  void watch(const std::stop_token& stop);

  ControlChannel channel_;
  Program program_;
  std::jthread watcher_;
};

}  // namespace millrace::experiments
