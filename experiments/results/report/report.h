#pragma once

#include <filesystem>
#include <string>

namespace millrace::experiments {

/// The text of report.html, from the files in a results folder of millrace-train, millrace-compare
/// or millrace-balance. Throws InvalidArgument if summary.json cannot be read. Any other file may
/// be absent or damaged; the page then lacks that part.
std::string render_report(const std::filesystem::path& folder);

}  // namespace millrace::experiments
