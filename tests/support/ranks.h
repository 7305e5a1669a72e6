#pragma once

#include <millrace/system.h>

#include <functional>

#include "runtime/engine/engine.h"
#include "tests/support/net.h"

// With MILLRACE_TEST_RANKS=N, a test program starts N - 1 copies of itself, and all run each test
// as the ranks of one job.

namespace millrace::test {

/// Rank 0's, on every rank.
State shared(const State& state);
bool shared(bool verdict);

/// Calls `use` with an engine on this back end, which the other ranks follow.
void lead_or_follow(const Net& net, const Plan& plan, const Options& options, Backend& backend,
                    const std::function<void(Engine&)>& use);

}  // namespace millrace::test
