#pragma once

#include <optional>
#include <string>

#include "runtime/ranks/launch.h"

namespace millrace {

std::string host_name();

/// The IPv4 address at which the other ranks can most likely reach this one. Gloo would take that
/// of the host's name, which many systems map to the loopback interface.
std::optional<std::string> own_address(const Launch& launch);

}  // namespace millrace
