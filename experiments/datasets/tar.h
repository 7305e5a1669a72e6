#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <string>

namespace millrace::experiments::datasets {

/// The content of each file in a .tar or .tar.gz that has one of `names`, in whichever folder.
/// Writes nothing. Throws InvalidArgument if any part of the archive is damaged or unsafe.
std::map<std::string, std::string> read_from_tar(const std::filesystem::path& path,
                                                 const std::set<std::string>& names);

/// Whether it is gzipped, or has the mark or the name of a tar file.
bool is_archive(const std::filesystem::path& path);

}  // namespace millrace::experiments::datasets
