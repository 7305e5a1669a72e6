#pragma once

#include <millrace/options.h>
#include <millrace/profile.h>

#include "runtime/device/backend.h"

namespace millrace {

/// Times a small and a large message from one thread to another, carried as between two stages.
/// Where nothing is copied, the bandwidth is that at which the receiver reads what the sender
/// wrote.
LinkProfile measure_link(Backend& backend, at::Device from, at::Device to, Link link);

}  // namespace millrace
