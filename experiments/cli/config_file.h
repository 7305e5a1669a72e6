#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace millrace::experiments {

/// One key of a `--config` file.
struct Setting {
  /// Such as "--batch-size".
  std::string flag{};
  /// As on the command line.
  std::string value{};
  /// The file and the line, for messages.
  std::string place{};
};

/// Maps each name of a flag, such as "--max-epochs", to its usual name.
using FlagNames = std::map<std::string, std::string>;

/// Throws InvalidArgument, naming the line. For an unknown key it names the nearest known one.
std::vector<Setting> read_config_file(const std::filesystem::path& path, const FlagNames& known);

}  // namespace millrace::experiments
