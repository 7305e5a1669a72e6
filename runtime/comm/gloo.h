#pragma once

#include <memory>

#include "runtime/comm/launch.h"
#include "runtime/device/process_group.h"

namespace gloo::transport {
class Device;
}

namespace millrace {

/// This process's port for Gloo, and the thread that serves it.
class Gloo {
 public:
  /// On the interface in GLOO_SOCKET_IFNAME, or else on the one that leads to the master.
  explicit Gloo(const Launch& launch);

  /// Its calls wait for ever: only the heartbeats can tell a lost peer from a slow one.
  [[nodiscard]] std::unique_ptr<ProcessGroup> connect(const GroupOptions& group_options) const;

 private:
  std::shared_ptr<gloo::transport::Device> device_;
};

}  // namespace millrace
