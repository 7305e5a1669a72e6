#pragma once

#include <cstddef>
#include <optional>
#include <string_view>

namespace millrace::experiments {

// All text for people goes through here, from one thread at a time. A stream that nobody reads is
// no error: the run's files matter more.

/// Lines on standard output.
void print_result(std::string_view text);
/// Lines on standard error.
void print_notice(std::string_view text);
void print_warning(std::string_view text);

/// The width of standard error, if it is a terminal that can redraw a line.
std::optional<std::size_t> terminal_columns();
/// A line on that terminal which the next text replaces.
void print_transient(std::string_view line);

}  // namespace millrace::experiments
