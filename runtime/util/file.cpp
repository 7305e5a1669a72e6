#include "runtime/util/file.h"

#include <millrace/error.h>

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <system_error>
#include <utility>

#include "runtime/util/crc32c.h"

namespace millrace::io {
namespace {

namespace fs = std::filesystem;

std::error_code last_error() { return {errno, std::generic_category()}; }

[[noreturn]] void fail_to_read(const fs::path& path, std::string_view cause) {
  throw InvalidArgument(fmt::format("cannot read {}: {}", path.string(), cause));
}

/// An open file descriptor. Failures are std::system_error.
class Descriptor {
 public:
  Descriptor(const fs::path& path, int flags) : fd_(::open(path.c_str(), flags | O_CLOEXEC, 0666)) {
    if (fd_ < 0) {
      throw std::system_error(last_error());
    }
  }
  ~Descriptor() { ::close(fd_); }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  Descriptor(Descriptor&&) = delete;
  Descriptor& operator=(Descriptor&&) = delete;

  void write(std::string_view bytes) const {
    while (!bytes.empty()) {
      const ssize_t written = ::write(fd_, bytes.data(), bytes.size());
      if (written >= 0) {
        bytes.remove_prefix(static_cast<std::size_t>(written));
      } else if (errno != EINTR) {
        throw std::system_error(last_error());
      }
    }
  }

  void sync() const {
    // EINVAL: the file system has no way to sync, as with folders on some network mounts.
    if (::fsync(fd_) != 0 && errno != EINVAL) {
      throw std::system_error(last_error());
    }
  }

 private:
  int fd_;
};

/// In the same folder, because a rename is atomic only within one file system.
fs::path temporary_beside(const fs::path& path) {
  static std::atomic<std::uint64_t> count = 0;
  return path.parent_path() /
         fmt::format(".{}.{}-{}.tmp", path.filename().string(), ::getpid(), count++);
}

}  // namespace

InputFile::InputFile(fs::path path) : path_(std::move(path)) {
  std::error_code error;
  const fs::file_status status = fs::status(path_, error);
  if (error) {
    fail_to_read(path_, error.message());
  }
  if (!fs::is_regular_file(status)) {
    fail_to_read(path_, fs::is_directory(status) ? "it is a folder" : "it is not a regular file");
  }
  stream_.open(path_, std::ios::binary);
  if (!stream_) {
    fail_to_read(path_, last_error().message());
  }
  size_ = fs::file_size(path_, error);
  if (error) {
    fail_to_read(path_, error.message());
  }
}

void InputFile::read(void* destination, std::uint64_t bytes) {
  if (!stream_.read(static_cast<char*>(destination), static_cast<std::streamsize>(bytes))) {
    fail_to_read(path_, stream_.eof() ? "it ends too early" : last_error().message());
  }
}

std::string InputFile::read(std::uint64_t bytes) {
  std::string content(bytes, '\0');
  read(content.data(), bytes);
  return content;
}

std::string read_file(const fs::path& path) {
  InputFile file(path);
  return file.read(file.size());
}

std::uint32_t checksum_of(const fs::path& path) {
  constexpr std::uint64_t kBlock = std::uint64_t{1} << 20U;
  InputFile file(path);
  std::uint32_t checksum = 0;
  for (std::uint64_t done = 0; done < file.size(); done += kBlock) {
    checksum = crc32c(file.read(std::min(kBlock, file.size() - done)), checksum);
  }
  return checksum;
}

void write_atomically(const fs::path& path, std::span<const std::string_view> parts) {
  const fs::path temporary = temporary_beside(path);
  try {
    const Descriptor file(temporary, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW);
    for (const std::string_view part : parts) {
      file.write(part);
    }
    file.sync();
    fs::rename(temporary, path);
    // The new name is on disk only once its folder is.
    Descriptor(fs::absolute(path).parent_path(), O_RDONLY | O_DIRECTORY).sync();
  } catch (const std::system_error& error) {
    std::error_code ignored;
    fs::remove(temporary, ignored);
    throw Error(fmt::format("cannot write {}: {}", path.string(), error.code().message()));
  }
}

void write_atomically(const fs::path& path, std::string_view content) {
  write_atomically(path, std::span(&content, 1));
}

void append_durably(const fs::path& path, std::uint64_t kept, std::string_view content) try {
  const Descriptor file(path, O_WRONLY | O_CREAT | O_APPEND | O_NOFOLLOW);
  fs::resize_file(path, kept);
  file.write(content);
  file.sync();
} catch (const std::system_error& error) {
  throw Error(fmt::format("cannot write {}: {}", path.string(), error.code().message()));
}

std::string intended_name(const fs::path& file) {
  const std::string name = file.filename().string();
  return name.starts_with('.') && name.ends_with(".tmp") ? file.stem().stem().string().substr(1)
                                                         : name;
}

void create_folder(const fs::path& folder) try {
  fs::path existing = fs::weakly_canonical(fs::absolute(folder));
  const fs::path wanted = existing;
  while (!fs::exists(existing)) {
    existing = existing.parent_path();
  }
  fs::create_directories(wanted);
  for (fs::path made = wanted; made != existing; made = made.parent_path()) {
    Descriptor(made.parent_path(), O_RDONLY | O_DIRECTORY).sync();
  }
} catch (const std::system_error& error) {
  throw Error(fmt::format("cannot create {}: {}", folder.string(), error.code().message()));
}

}  // namespace millrace::io
