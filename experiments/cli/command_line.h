#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "experiments/cli/config.h"

namespace millrace::experiments {

const char* name_of(Program program);

/// Parses the arguments after the program's name, and any `--config` file. Returns nothing after
/// answering `--help` or `--version`. Throws InvalidArgument for a wrong flag or combination.
std::optional<Config> parse_flags(Program program, std::vector<std::string> arguments);

}  // namespace millrace::experiments
