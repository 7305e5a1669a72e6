#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace millrace::io {

/// A regular file. Throws InvalidArgument, naming the file and the cause.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);

  [[nodiscard]] std::uint64_t size() const { return size_; }
  /// Fills `destination` with the next `bytes` bytes.
  void read(void* destination, std::uint64_t bytes);
  std::string read(std::uint64_t bytes);
  void seek(std::uint64_t offset);

 private:
  std::filesystem::path path_;
  std::ifstream stream_;
  std::uint64_t size_ = 0;
};

/// All of a file, and its CRC-32C. Both throw as InputFile does.
std::string read_file(const std::filesystem::path& path);
std::uint32_t checksum_of(const std::filesystem::path& path);

/// A file's bytes in memory that the kernel pages in and out. Throws InvalidArgument.
std::shared_ptr<char> map_file(const std::filesystem::path& path, std::uint64_t bytes);

/// A new content for `path`, which is written beside it. Whatever happens, `path` holds either all
/// of its old content or all of the new. The methods throw Error.
class AtomicFile {
 public:
  explicit AtomicFile(std::filesystem::path path);
  ~AtomicFile();
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  /// No other host has a file of this name.
  [[nodiscard]] const std::filesystem::path& temporary() const { return temporary_; }
  void write(std::uint64_t offset, std::string_view bytes) const;
  /// Syncs it to disk, and puts it in the place of `path`.
  void commit() const;

 private:
  std::filesystem::path path_;
  std::filesystem::path temporary_;
};

/// Writes into another process's AtomicFile, and syncs that. False if it cannot, as when this host
/// does not see the file.
bool try_to_write_into(const std::filesystem::path& temporary, std::uint64_t offset,
                       std::string_view bytes);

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
