#pragma once

#include "experiments/config.h"

// What each program does with its flags; see `run_program`.

namespace millrace::experiments {

bool run_train(const Config& config);
bool run_compare(const Config& config);
bool run_eval(const Config& flags);
bool run_balance(const Config& config);
bool run_speedup(const Config& config);

}  // namespace millrace::experiments
