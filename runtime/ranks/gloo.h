#pragma once

#include <memory>

#include "runtime/ranks/circle.h"
#include "runtime/ranks/launch.h"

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
  [[nodiscard]] std::unique_ptr<Circle> connect(const Meeting& meeting) const;

 private:
  std::shared_ptr<gloo::transport::Device> device_;
};

}  // namespace millrace
