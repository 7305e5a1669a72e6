#pragma once

#include "runtime/schedule/action.h"

namespace millrace {

/// Of an action other than an exchange, in forward passes.
inline double typical_duration(const Action& action) { return action.op == Op::backward ? 2 : 1; }

/// Adds the exchanges to a round that has none and consumes all that it produces.
///
/// All stages order their exchanges by one clock, that of a simulated run. The earliest exchange
/// that is still open therefore has both ends waiting for it, and no link needs a buffer.
Round with_exchanges(const Topology& topology, const Round& round);

}  // namespace millrace
