#pragma once

#include <span>

#include "experiments/cli/config.h"

namespace millrace::experiments {

/// The common part of each `main`. It sets up the process, parses the flags, runs `body`, and turns
/// the outcome into an exit status and at most one error message. `body` returns whether all went
/// well.
int run_program(Program program, std::span<char* const> argv, bool (*body)(const Config&));

// The programs' bodies.

bool run_train(const Config& config);
bool run_compare(const Config& config);
bool run_eval(const Config& flags);
bool run_balance(const Config& config);
bool run_speedup(const Config& config);

}  // namespace millrace::experiments
