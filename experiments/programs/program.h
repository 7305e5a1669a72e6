#pragma once

#include <span>

#include "experiments/cli/command_line.h"
#include "experiments/cli/config.h"

namespace millrace::experiments {

/// The frame of each `main`: sets up the process, parses the flags, runs `body`, and turns the
/// outcome into an exit status and at most one error message. `body` says whether all went well.
int run_program(Program program, std::span<char* const> argv, bool (*body)(const Config&));

// What each program does with its flags; see `run_program`.

bool run_train(const Config& config);
bool run_compare(const Config& config);
bool run_eval(const Config& flags);
bool run_balance(const Config& config);
bool run_speedup(const Config& config);

}  // namespace millrace::experiments
