#pragma once

#include <CLI/CLI.hpp>

#include "experiments/cli/command_line.h"

namespace millrace::experiments {

/// Gives `app` the flags of a program, which store their values in `config`.
void declare_flags(CLI::App& app, Program program, Config& config);

}  // namespace millrace::experiments
