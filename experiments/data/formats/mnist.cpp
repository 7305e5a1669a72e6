#include "experiments/data/formats/mnist.h"

#include <millrace/error.h>

#include <endian.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "experiments/data/formats/limits.h"
#include "experiments/text.h"

namespace millrace::experiments::formats {
namespace {

namespace fs = std::filesystem;

// The format: big-endian 32-bit words for the type and rank and for each size, then the elements.

constexpr std::int64_t kUnsignedBytesMagic = 0x800;

std::int64_t read_header_word(GzipFile& file) {
  std::uint32_t word = 0;
  if (file.read(&word, sizeof word) != sizeof word) {
    refuse(file.path(), "is cut off inside its header");
  }
  return be32toh(word);
}

constexpr std::int64_t kMnistClasses = 10;
constexpr int kLabelRank = 1;
constexpr int kImageRank = 3;

std::string idx_name(std::string_view split, int rank, char separator = '-') {
  return fmt::format("{}-{}{}idx{}-ubyte", split, rank == kLabelRank ? "labels" : "images",
                     separator, rank);
}

std::optional<fs::path> find_idx(const fs::path& folder, std::string_view split, int rank) {
  for (const char* extension : {"", ".gz"}) {
    for (const char separator : {'-', '.'}) {
      if (fs::path path = folder / (idx_name(split, rank, separator) + extension);
          fs::is_regular_file(path)) {
        return path;
      }
    }
  }
  return std::nullopt;
}

fs::path require_idx(const fs::path& folder, std::string_view split, int rank) {
  const std::optional<fs::path> path = find_idx(folder, split, rank);
  if (!path) {
    refuse(folder / idx_name(split, rank), "is missing, with and without .gz");
  }
  return *path;
}

bool holds_idx(const fs::path& folder) {
  return find_idx(folder, "train", kImageRank) || find_idx(folder, "train", kLabelRank) ||
         find_idx(folder, "t10k", kImageRank) || find_idx(folder, "t10k", kLabelRank);
}

Images read_idx_split(const fs::path& folder, std::string_view split,
                      std::optional<std::int64_t> limit) {
  const fs::path image_path = require_idx(folder, split, kImageRank);
  const fs::path label_path = require_idx(folder, split, kLabelRank);
  IdxFile image_file(image_path, kImageRank);
  IdxFile label_file(label_path, kLabelRank);
  const std::vector<std::int64_t> shape = image_file.shape();
  if (label_file.shape()[0] != shape[0]) {
    refuse(label_path, fmt::format("claims {} labels, but {} claims {} images",
                                   label_file.shape()[0], image_path.string(), shape[0]));
  }

  const std::int64_t count = limit.value_or(shape[0]);
  Images images{.channels = 1, .height = shape[1], .width = shape[2]};
  for (const std::uint8_t label : std::move(label_file).read(count)) {
    images.labels.push_back(label);
    if (label >= kMnistClasses) {
      refuse(label_path, fmt::format("is mislabelled: sample {} has label {}, not one of 0 to {}",
                                     images.size(), label, kMnistClasses - 1));
    }
  }
  images.pixels = std::move(image_file).read(count);
  return images;
}

}  // namespace

IdxFile::IdxFile(const std::filesystem::path& path, int dimensions) : file_(path) {
  if (const std::int64_t magic = read_header_word(file_);
      magic != kUnsignedBytesMagic + dimensions) {
    refuse(path, fmt::format("is not an IDX file of {}: it begins with {:#010x}, not {:#010x}",
                             dimensions == 1 ? "labels" : "images", magic,
                             kUnsignedBytesMagic + dimensions));
  }
  for (int i = 0; i < dimensions; ++i) {
    shape_.push_back(read_header_word(file_));
    bytes_ = std::min(bytes_ * shape_.back(), kMaxIdxBytes + 1);
  }
  const auto refuse_claim = [&](std::string_view cause) {
    refuse(path, fmt::format("claims {} bytes, {}", fmt::join(shape_, " by "), cause));
  };
  if (bytes_ == 0) {
    refuse_claim("and so is empty");
  }
  if (bytes_ > file_.capacity()) {
    refuse_claim("more than the file holds");
  }
  if (bytes_ > kMaxIdxBytes) {
    refuse_claim(fmt::format("more than the limit of {} MiB", kMaxIdxBytes / kMebibyte));
  }
}

std::vector<std::uint8_t> IdxFile::read(std::int64_t count) && {
  const std::int64_t row_bytes = bytes_ / shape_[0];
  std::vector<std::uint8_t> rows(std::min(count, shape_[0]) * row_bytes);
  std::int64_t found = file_.read(rows.data(), std::ssize(rows));
  found += file_.skip(bytes_ - found + 1);
  if (found < bytes_) {
    refuse(file_.path(), fmt::format("is cut off after {} of the {} samples that its header claims",
                                     found / row_bytes, shape_[0]));
  }
  if (found > bytes_) {
    refuse(file_.path(),
           fmt::format("goes on after the {} samples that its header claims", shape_[0]));
  }
  return rows;
}

std::optional<fs::path> find_mnist(const fs::path& path, const std::string& name) {
  const fs::path usual = torchvision_folder(path, name);
  for (const fs::path& folder : {usual, usual.parent_path(), path / name, path, path / "raw"}) {
    if (holds_idx(folder)) {
      return folder;
    }
  }
  return std::nullopt;
}

fs::path torchvision_folder(const fs::path& root, const std::string& name) {
  return root / (name == "mnist" ? "MNIST" : "FashionMNIST") / "raw";
}

std::optional<std::string> official_mnist_name(const fs::path& folder) try {
  using Labels = std::vector<std::uint8_t>;
  const Labels first = IdxFile(require_idx(folder, "t10k", kLabelRank), kLabelRank).read(12);
  if (first == Labels{7, 2, 1, 0, 4, 1, 4, 9, 5, 9, 0, 6}) {
    return "mnist";
  }
  if (first == Labels{9, 2, 1, 1, 6, 1, 4, 6, 5, 7, 4, 5}) {
    return "fashion-mnist";
  }
  return std::nullopt;
} catch (const InvalidArgument&) {
  return std::nullopt;  // Reading the data will say what is wrong.
}

std::string guess_mnist_name(const fs::path& folder) {
  const fs::path place = fs::canonical(folder);
  const fs::path named = place.filename() == "raw" ? place.parent_path() : place;
  const bool fashion = lower_case(named.filename().string()).find("fashion") != std::string::npos;
  return official_mnist_name(folder).value_or(fashion ? "fashion-mnist" : "mnist");
}

ImageDataset read_mnist(const fs::path& folder, const std::string& name,
                        const DataRequest& request) {
  ImageDataset data{.name = name,
                    .classes = kMnistClasses,
                    .test = read_idx_split(folder, "t10k", request.limits.test)};
  data.train = request.test_only ? Images{1, data.test.height, data.test.width}
                                 : read_idx_split(folder, "train", request.limits.train);
  if (data.train.height != data.test.height || data.train.width != data.test.width) {
    refuse(folder,
           fmt::format("has training images of {}x{}, but test images of {}x{}", data.train.width,
                       data.train.height, data.test.width, data.test.height));
  }
  if (const auto official = official_mnist_name(folder); official && official != name) {
    data.notes.push_back(fmt::format("{} holds {}, not {}", folder.string(), *official, name));
  }
  return data;
}

}  // namespace millrace::experiments::formats
