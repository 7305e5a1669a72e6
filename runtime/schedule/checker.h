#pragma once

#include <optional>
#include <span>
#include <string>

#include "runtime/schedule/step_program.h"

namespace millrace {

/// Plays the calls and a final drain, and returns the first of these rules that is broken:
///
/// - Each round finishes without the next one, although no link buffers anything and the transfers
///   happen one at a time, as `order_transfers` lists them. One blocks until all its ends are
///   there.
/// - A message is made before it is sent, and received before it is used.
/// - Each chunk runs each micro-batch forward once and backward once, and updates once a batch.
///   An unlabelled batch may be forgotten instead.
/// - The activations and the delay stay within what the schedule states.
/// - A drain, and each round of an exact schedule, leaves nothing behind.
std::optional<std::string> check(const Schedule& schedule, const Topology& topology,
                                 std::span<const Call> calls);

}  // namespace millrace
