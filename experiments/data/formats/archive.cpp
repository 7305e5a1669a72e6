#include "experiments/data/formats/archive.h"

#include <archive.h>
#include <archive_entry.h>
#include <fmt/format.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <exception>
#include <memory>
#include <utility>
#include <vector>

#include "experiments/data/formats/limits.h"
#include "runtime/util/file.h"

namespace millrace::experiments::formats {
namespace {

namespace fs = std::filesystem;

/// libarchive reads the tar format. zlib decompresses, because libarchive ignores gzip's checksum.
class TarReader {
 public:
  explicit TarReader(const fs::path& path) : file_(path) {
    archive_read_support_format_tar(archive_.get());
    if (archive_read_open(archive_.get(), this, nullptr, supply, nullptr) != ARCHIVE_OK) {
      fail("is neither a .tar.gz nor a .tar archive; give --data the folder with the files");
    }
  }
  ~TarReader() = default;
  TarReader(const TarReader&) = delete;
  TarReader& operator=(const TarReader&) = delete;
  TarReader(TarReader&&) = delete;
  TarReader& operator=(TarReader&&) = delete;

  /// Null at the end.
  archive_entry* next() {
    archive_entry* entry = nullptr;
    const int status = archive_read_next_header(archive_.get(), &entry);
    if (status == ARCHIVE_EOF) {
      while (refill() > 0) {
      }
      return nullptr;
    }
    // A warning is about a name that the locale cannot spell.
    if (status != ARCHIVE_OK && status != ARCHIVE_WARN) {
      fail("is cut off or damaged; get it again");
    }
    check_unpacked_size(archive_entry_size(entry));
    return entry;
  }

  std::string content(std::int64_t size) {
    std::string bytes(static_cast<std::size_t>(size), '\0');
    if (archive_read_data(archive_.get(), bytes.data(), bytes.size()) != size) {
      fail("is cut off: a header claims more than the archive holds");
    }
    return bytes;
  }

 private:
  static la_ssize_t supply(archive* /*unused*/, void* self, const void** block) {
    TarReader& reader = *static_cast<TarReader*>(self);
    *block = reader.block_.data();
    try {
      return reader.refill();
    } catch (...) {
      reader.failure_ = std::current_exception();
      return ARCHIVE_FATAL;
    }
  }

  std::int64_t refill() {
    const std::int64_t count = file_.read(block_.data(), std::ssize(block_));
    unpacked_ += count;
    check_unpacked_size(0);
    return count;
  }

  void check_unpacked_size(std::int64_t more) const {
    if (more > kMaxArchiveBytes - unpacked_) {
      refuse(file_.path(),
             fmt::format("unpacks to more than the limit of {} MiB", kMaxArchiveBytes / kMebibyte));
    }
  }

  [[noreturn]] void fail(std::string_view cause) const {
    if (failure_) {
      std::rethrow_exception(failure_);
    }
    refuse(file_.path(), cause);
  }

  GzipFile file_;
  std::vector<char> block_ = std::vector<char>(1 << 16);
  std::int64_t unpacked_ = 0;
  std::exception_ptr failure_;
  std::unique_ptr<archive, int (*)(archive*)> archive_{archive_read_new(), archive_read_free};
};

fs::path path_or_empty(const char* text) { return text == nullptr ? "" : text; }

bool leaves_its_folder(const fs::path& path) {
  const fs::path normal = path.lexically_normal();
  return normal.is_absolute() || std::ranges::count(normal, fs::path("..")) > 0;
}

/// Nothing is unpacked here, but an archive that would harm whoever unpacks it is no data set.
void check_destination(const fs::path& tar, const fs::path& member, archive_entry* entry) {
  if (leaves_its_folder(member) ||
      leaves_its_folder(member.parent_path() / path_or_empty(archive_entry_symlink(entry))) ||
      leaves_its_folder(path_or_empty(archive_entry_hardlink(entry)))) {
    refuse(tar, fmt::format("holds {}, which leads out of the archive's folder",
                            excerpt(member.string())));
  }
}

}  // namespace

GzipFile::GzipFile(std::filesystem::path path)
    : path_(std::move(path)),
      capacity_(static_cast<std::int64_t>(io::InputFile(path_).size())),
      file_(gzopen(path_.c_str(), "rbe"), gzclose) {
  if (!file_) {
    refuse(path_, "cannot be opened");
  }
  if (gzdirect(file_.get()) == 0) {
    capacity_ *= kMaxDeflateRatio;
  }
}

std::int64_t GzipFile::read(void* destination, std::int64_t bytes) {
  const z_size_t count = gzfread(destination, 1, static_cast<z_size_t>(bytes), file_.get());
  int status = Z_OK;
  gzerror(file_.get(), &status);
  if (status == Z_ERRNO) {
    refuse(path_, "cannot be read");
  }
  if (status == Z_BUF_ERROR) {
    refuse(path_, "is cut off in the middle of its gzip data; get it again");
  }
  if (status != Z_OK) {
    refuse(path_, "has damaged gzip data; get it again");
  }
  return static_cast<std::int64_t>(count);
}

std::int64_t GzipFile::skip(std::int64_t bytes) {
  std::array<char, 1 << 16> scratch;
  std::int64_t left = bytes;
  while (const std::int64_t count = read(scratch.data(), std::min(left, std::ssize(scratch)))) {
    left -= count;
  }
  return bytes - left;
}

std::map<std::string, std::string> read_from_tar(const fs::path& path,
                                                 const std::set<std::string>& names) {
  std::map<std::string, std::string> files;
  TarReader reader(path);
  while (archive_entry* entry = reader.next()) {
    const fs::path member = path_or_empty(archive_entry_pathname(entry));
    check_destination(path, member, entry);
    const std::string name = member.filename().string();
    if (!names.contains(name)) {
      continue;
    }
    if (files.contains(name)) {
      refuse(path, fmt::format("holds more than one {}", name));
    }
    if (archive_entry_filetype(entry) != AE_IFREG || archive_entry_hardlink(entry) != nullptr) {
      refuse(path, fmt::format("holds a {} that is not a regular file", name));
    }
    const std::int64_t size = archive_entry_size(entry);
    if (size < 0 || size > kMaxBatchFileBytes) {
      refuse(path, fmt::format("claims {} bytes for {}, more than the limit of {} MiB", size, name,
                               kMaxBatchFileBytes / kMebibyte));
    }
    files[name] = reader.content(size);
  }
  return files;
}

bool is_archive(const fs::path& path) {
  constexpr std::uint64_t kMarkAt = 257;
  constexpr std::string_view kMark = "ustar";
  io::InputFile file(path);
  const std::string start = file.read(std::min(file.size(), kMarkAt + kMark.size()));
  return start.starts_with("\x1f\x8b") || start.ends_with(kMark) || path.extension() == ".tar" ||
         path.extension() == ".gz";
}

}  // namespace millrace::experiments::formats
