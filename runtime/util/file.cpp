#include "runtime/util/file.h"

#include <millrace/error.h>

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <random>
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

  void write(std::uint64_t offset, std::string_view bytes) const {
    if (::lseek(fd_, static_cast<off_t>(offset), SEEK_SET) < 0) {
      throw std::system_error(last_error());
    }
    write(bytes);
  }

  [[nodiscard]] std::shared_ptr<char> map(std::uint64_t bytes) const {
    void* const memory = ::mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE, fd_, 0);
    if (memory == MAP_FAILED) {
      throw std::system_error(last_error());
    }
    return {static_cast<char*>(memory), [bytes](char* first) { ::munmap(first, bytes); }};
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

void writing(const fs::path& path, const auto& work) try {
  work();
} catch (const std::system_error& error) {
  throw Error(fmt::format("cannot write {}: {}", path.string(), error.code().message()));
}

/// In the same folder, because a rename is atomic only within one file system.
fs::path temporary_beside(const fs::path& path) {
  std::random_device random;
  return path.parent_path() /
         fmt::format(".{}.{}-{}.tmp", path.filename().string(), random(), random());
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

void InputFile::seek(std::uint64_t offset) {
  stream_.clear();
  stream_.seekg(static_cast<std::streamoff>(offset));
}

std::shared_ptr<char> map_file(const fs::path& path, std::uint64_t bytes) try {
  return Descriptor(path, O_RDONLY).map(bytes);
} catch (const std::system_error& error) {
  fail_to_read(path, error.code().message());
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

AtomicFile::AtomicFile(fs::path path)
    : path_(std::move(path)), temporary_(temporary_beside(path_)) {
  writing(path_, [&] { const Descriptor created(temporary_, O_WRONLY | O_CREAT | O_EXCL); });
}

AtomicFile::~AtomicFile() {
  std::error_code ignored;
  fs::remove(temporary_, ignored);
}

void AtomicFile::write(std::uint64_t offset, std::string_view bytes) const {
  writing(path_, [&] { Descriptor(temporary_, O_WRONLY | O_NOFOLLOW).write(offset, bytes); });
}

void AtomicFile::commit() const {
  writing(path_, [&] {
    Descriptor(temporary_, O_WRONLY | O_NOFOLLOW).sync();
    fs::rename(temporary_, path_);
    // The new name is on disk only once its folder is.
    Descriptor(fs::absolute(path_).parent_path(), O_RDONLY | O_DIRECTORY).sync();
  });
}

bool try_to_write_into(const fs::path& temporary, std::uint64_t offset,
                       std::string_view bytes) try {
  if (intended_name(temporary) == temporary.filename()) {
    return false;
  }
  const Descriptor file(temporary, O_WRONLY | O_NOFOLLOW);
  file.write(offset, bytes);
  file.sync();
  return true;
} catch (const std::system_error&) {
  return false;
}

void write_atomically(const fs::path& path, std::string_view content) {
  const AtomicFile file(path);
  file.write(0, content);
  file.commit();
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
