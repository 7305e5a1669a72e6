#pragma once

#include <CLI/CLI.hpp>

#include <string>

namespace millrace::experiments {

/// The text of `--help`, in 80 columns. CLI11's own does not wrap before its version 2.5.
std::string help_text(const CLI::App& app, const std::string& example);

}  // namespace millrace::experiments
