#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "experiments/cli/config.h"

namespace millrace::experiments {

const char* name_of(Program program);

/// Parses the arguments after the program's name. Gives nothing if it has answered `--help` or
/// `--version`. Throws InvalidArgument for what the flags alone show to be wrong.
std::optional<Config> parse_flags(Program program, std::vector<std::string> arguments);

}  // namespace millrace::experiments
