#pragma once

#include <optional>
#include <string>

#include "runtime/comm/launch.h"

namespace millrace {

std::string host_name();

/// The IPv4 address at which the other ranks can most likely reach this one. Gloo would take that
/// of the host's name, which many systems map to the loopback interface.
std::optional<std::string> own_address(const Launch& launch);

/// Where this rank finds the store that rank 0 or the launcher serves.
std::string store_address(const Launch& launch);

struct Listener {
  std::string address;
  int socket;
};

/// A socket for rank 0's store, on one address alone: the store asks nobody who they are. Throws
/// std::system_error.
Listener listen_for_ranks(const Launch& launch);

}  // namespace millrace
