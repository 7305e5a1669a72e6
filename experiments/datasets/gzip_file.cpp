#include "experiments/datasets/gzip_file.h"

#include <zlib.h>

#include <algorithm>
#include <array>
#include <utility>

#include "experiments/datasets/limits.h"
#include "experiments/datasets/refusal.h"
#include "runtime/util/file.h"

namespace millrace::experiments::datasets {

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

}  // namespace millrace::experiments::datasets
