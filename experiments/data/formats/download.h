#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace millrace::experiments {

/// Called often, in bytes, and at least once a second while a transfer waits. A new attempt starts
/// again from 0. What it throws ends the download and is passed on.
using DownloadProgress =
    std::function<void(const std::string& file, std::int64_t done, std::int64_t total)>;

/// Fetches cifar10, mnist or fashion-mnist to where `load_dataset` finds it in `folder`, unless it
/// can be read from there already. `mirror` is the URL of a folder with the files, or empty for the
/// official one. Throws InvalidArgument for a wrong argument and Error for a failed transfer.
void download_dataset(const std::string& name, const std::filesystem::path& folder,
                      const std::string& mirror, const DownloadProgress& progress,
                      bool test_only = false);

struct RemoteFile {
  std::string name;
  /// The server may send no more than this.
  std::int64_t bytes;
  /// The accepted checksums, in lower-case hexadecimal.
  std::vector<std::string> sha256;
};

struct RetryPolicy {
  /// How many attempts in a row may fail without getting further.
  int attempts = 4;
  /// The pause before the second attempt. It doubles with each further one.
  std::chrono::milliseconds pause{1000};
  /// For connecting, and for a transfer that stands still.
  std::chrono::seconds timeout{30};
};

/// Fetches each file that `folder` does not hold with the right checksum. A file gets its name only
/// once it is whole, checked and on disk.
void download_files(const std::vector<RemoteFile>& files, const std::filesystem::path& folder,
                    const std::string& base_url, const DownloadProgress& progress,
                    const RetryPolicy& retries = {});

}  // namespace millrace::experiments
