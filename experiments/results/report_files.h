#pragma once

#include <millrace/plan.h>

#include <cstddef>
#include <filesystem>
#include <string_view>

// The files to look at. One that cannot be written costs only a warning: the others matter more.

namespace millrace::experiments {

/// How many of a trace's events the report needs: a few dozen steps.
std::size_t timeline_events(const Plan& plan, int microbatches);

/// Writes the first `events` of a trace for the report, and with `whole` also all of it.
void write_timeline(const std::filesystem::path& folder, std::string_view trace, std::size_t events,
                    bool whole);

/// From the files that are in the folder.
void write_report(const std::filesystem::path& folder);

}  // namespace millrace::experiments
