#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <span>
#include <string>
#include <string_view>

namespace millrace::io {

/// A regular file, read from front to back. Throws InvalidArgument, naming the file and the cause.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);

  [[nodiscard]] std::uint64_t size() const { return size_; }
  /// Fills `destination` with the next `bytes` bytes.
  void read(void* destination, std::uint64_t bytes);
  std::string read(std::uint64_t bytes);

 private:
  std::filesystem::path path_;
  std::ifstream stream_;
  std::uint64_t size_ = 0;
};

/// All of a file, and its CRC-32C. Both throw as InputFile does.
std::string read_file(const std::filesystem::path& path);
std::uint32_t checksum_of(const std::filesystem::path& path);

/// Replaces `path` with `parts`, joined, and syncs it to disk. Whatever happens meanwhile, `path`
/// holds either all of its old content or all of the new. Throws Error.
void write_atomically(const std::filesystem::path& path, std::span<const std::string_view> parts);
void write_atomically(const std::filesystem::path& path, std::string_view content);
/// The name that such a write was meant for, if it was killed and left this file. Otherwise the
/// file's own.
std::string intended_name(const std::filesystem::path& file);

/// Replaces all that follows the first `kept` bytes, and syncs the file to disk. Throws Error.
void append_durably(const std::filesystem::path& path, std::uint64_t kept,
                    std::string_view content);

/// With its parents, and synced to disk. Throws Error.
void create_folder(const std::filesystem::path& folder);

}  // namespace millrace::io
