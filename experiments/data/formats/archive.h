#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <set>
#include <string>

struct gzFile_s;  // NOLINT(readability-identifier-naming): zlib's

namespace millrace::experiments::formats {

/// A file that is read from front to back, and decompressed if it is gzipped, whatever its name.
/// Throws InvalidArgument. Only reading to the end checks gzip's checksum.
class GzipFile {
 public:
  explicit GzipFile(std::filesystem::path path);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  /// The most bytes that a file of this size can yield.
  [[nodiscard]] std::int64_t capacity() const { return capacity_; }

  /// Returns the number of bytes read, which is less than `bytes` only at the end.
  std::int64_t read(void* destination, std::int64_t bytes);
  /// As `read`, but keeps nothing.
  std::int64_t skip(std::int64_t bytes);

 private:
  std::filesystem::path path_;
  std::int64_t capacity_;
  std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> file_;
};

/// The content of each file in a .tar or .tar.gz that has one of `names`, in whichever folder.
/// Writes nothing. Throws InvalidArgument if any part of the archive is damaged or unsafe.
std::map<std::string, std::string> read_from_tar(const std::filesystem::path& path,
                                                 const std::set<std::string>& names);

/// Whether it is gzipped, or has the mark or the name of a tar file.
bool is_archive(const std::filesystem::path& path);

}  // namespace millrace::experiments::formats
