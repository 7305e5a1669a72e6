#include "experiments/data/formats/cifar10.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "experiments/data/formats/archive.h"
#include "experiments/data/formats/limits.h"
#include "experiments/data/formats/pickle.h"
#include "runtime/util/file.h"

namespace millrace::experiments::formats {
namespace {

namespace fs = std::filesystem;

/// The red, green and blue planes.
constexpr std::int64_t kCifarImageBytes = 3 * 32 * 32;
/// A label, then the image. CIFAR-100 has a second label.
constexpr std::int64_t kRecordBytes = 1 + kCifarImageBytes;
constexpr std::int64_t kCifar100RecordBytes = kRecordBytes + 1;

void append_label(std::int64_t label, const fs::path& origin, std::int64_t record, Images& images) {
  if (label < 0 || label >= kCifarClasses) {
    refuse(origin, fmt::format("is mislabelled: record {} has label {}, and CIFAR-10's are 0 to {}",
                               record + 1, label, kCifarClasses - 1));
  }
  images.labels.push_back(label);
}

void append_pixels(std::string_view bytes, Images& images) {
  const auto* first = reinterpret_cast<const std::uint8_t*>(bytes.data());
  images.pixels.insert(images.pixels.end(), first, first + bytes.size());
}

void check_binary_layout(std::string_view bytes, const fs::path& origin, std::int64_t count) {
  const std::int64_t size = std::ssize(bytes);
  if (size == 0) {
    refuse(origin, "is empty");
  }
  if (bytes.starts_with("\x1f\x8b")) {
    refuse(origin, "is gzipped; unpack it");
  }
  if (size > 1 && bytes[0] == '\x80' && bytes[1] >= 2 && bytes[1] <= 5) {
    refuse(origin, "is a pickle from CIFAR-10's Python layout, whose names do not end in .bin");
  }
  if (size % kCifar100RecordBytes == 0 && size % kRecordBytes != 0) {
    refuse(origin, "has the two-label records of CIFAR-100, not CIFAR-10's");
  }
  if (size > kCifarBatchRecords * kRecordBytes) {
    refuse(origin, fmt::format("has {} bytes, more than the {} of a CIFAR-10 file", size,
                               kCifarBatchRecords * kRecordBytes));
  }
  if (size / kRecordBytes < count) {
    refuse(origin, fmt::format("is cut off after {} of {} records", size / kRecordBytes,
                               kCifarBatchRecords));
  }
}

const PickleValue& entry_of(const PickleValue& dict, std::string_view key, const fs::path& origin) {
  for (std::size_t i = 0; dict.kind == PickleValue::Kind::dict && i < dict.items.size(); i += 2) {
    if (pickled_bytes(*dict.items[i], key.size()) == key) {
      return *dict.items[i + 1];
    }
  }
  refuse(origin, fmt::format("is not a batch of CIFAR-10: it has no '{}'", key));
}

std::vector<std::int64_t> pickled_labels(const PickleValue& value, const fs::path& origin) {
  std::vector<std::int64_t> labels;
  const auto is_integer = [](const PickleValue* item) {
    return item->kind == PickleValue::Kind::integer;
  };
  if (value.kind == PickleValue::Kind::sequence && std::ranges::all_of(value.items, is_integer)) {
    for (const PickleValue* item : value.items) {
      labels.push_back(item->integer);
    }
  } else if (const auto array = pickled_array(value); array && array->dtype == "i8") {
    labels.resize(array->bytes.size() / sizeof(std::int64_t));
    for (std::size_t i = 0; i < labels.size(); ++i) {
      std::memcpy(&labels[i], &array->bytes[i * sizeof(std::int64_t)], sizeof(std::int64_t));
    }
  } else {
    refuse(origin, "has 'labels' that are neither a list of integers nor an array of int64");
  }
  return labels;
}

/// Row-major.
std::string pickled_pixels(const PickleValue& value, std::int64_t rows, const fs::path& origin) {
  std::optional<PickledArray> array = pickled_array(value);
  if (!array || array->dtype != "u1" || array->shape != std::vector{rows, kCifarImageBytes}) {
    refuse(origin, fmt::format("has {0} labels, but its 'data' is not a uint8 array of {0} by {1}",
                               rows, kCifarImageBytes));
  }
  if (std::ssize(array->bytes) != rows * kCifarImageBytes) {
    refuse(origin, fmt::format("claims {} images, but holds {} bytes of pixels", rows,
                               array->bytes.size()));
  }
  if (!array->column_major) {
    return std::move(array->bytes);
  }
  std::string transposed(array->bytes.size(), '\0');
  for (std::int64_t i = 0; i < std::ssize(transposed); ++i) {
    transposed[i] = array->bytes[((i % kCifarImageBytes) * rows) + (i / kCifarImageBytes)];
  }
  return transposed;
}

/// The binary layout adds ".bin". The last is the test split.
constexpr std::array<std::string_view, 6> kBatchNames{
    "data_batch_1", "data_batch_2", "data_batch_3", "data_batch_4", "data_batch_5", "test_batch"};

std::set<std::string> batch_file_names() {
  std::set<std::string> names;
  for (const std::string_view name : kBatchNames) {
    names.insert({std::string(name), std::string(name) + ".bin"});
  }
  return names;
}

/// The batch files of a folder or an archive.
class BatchFiles {
 public:
  explicit BatchFiles(const fs::path& place) : place_(place), is_folder_(fs::is_directory(place)) {
    if (!is_folder_) {
      archived_ = read_from_tar(place, batch_file_names());
      if (archived_.empty()) {
        refuse(place, "holds no batch of CIFAR-10; any other archive has to be unpacked first");
      }
    }
    is_binary_ = std::ranges::any_of(batch_file_names(), [&](const std::string& name) {
      return name.ends_with(".bin") && holds(name);
    });
  }

  Images read_split(std::span<const std::string_view> batches, std::optional<std::int64_t> limit) {
    const std::int64_t wanted = limit.value_or(std::numeric_limits<std::int64_t>::max());
    Images images = no_cifar_images();
    images.pixels.reserve(std::min(wanted, std::ssize(batches) * kCifarBatchRecords) *
                          images.channels * images.height * images.width);
    const auto append = is_binary_ ? append_binary_batch : append_python_batch;
    for (auto batch = batches.begin(); batch != batches.end() && images.size() < wanted; ++batch) {
      const std::string name = std::string(*batch) + (is_binary_ ? ".bin" : "");
      append(take(name), place_ / name, wanted - images.size(), images);
    }
    return images;
  }

 private:
  [[nodiscard]] bool holds(const std::string& name) const {
    return is_folder_ ? fs::exists(place_ / name) : archived_.contains(name);
  }

  std::string take(const std::string& name) {
    if (!holds(name)) {
      refuse(place_ / name, "is missing");
    }
    if (!is_folder_) {
      return std::move(archived_[name]);
    }
    io::InputFile file(place_ / name);
    if (std::cmp_greater(file.size(), kMaxBatchFileBytes)) {
      refuse(place_ / name, fmt::format("has {} bytes, more than the limit of {} MiB", file.size(),
                                        kMaxBatchFileBytes / kMebibyte));
    }
    return file.read(file.size());
  }

  fs::path place_;
  bool is_folder_;
  bool is_binary_ = false;
  std::map<std::string, std::string> archived_;
};

}  // namespace

void append_binary_batch(std::string_view bytes, const fs::path& origin, std::int64_t count,
                         Images& images) {
  count = std::min(count, kCifarBatchRecords);
  check_binary_layout(bytes, origin, count);
  for (std::int64_t i = 0; i < count; ++i) {
    const std::string_view record = bytes.substr(i * kRecordBytes, kRecordBytes);
    append_label(static_cast<unsigned char>(record[0]), origin, i, images);
    append_pixels(record.substr(1), images);
  }
}

void append_python_batch(std::string_view bytes, const fs::path& origin, std::int64_t count,
                         Images& images) {
  const Pickle pickle(bytes, origin);
  const auto labels = pickled_labels(entry_of(pickle.root(), "labels", origin), origin);
  const std::string pixels =
      pickled_pixels(entry_of(pickle.root(), "data", origin), std::ssize(labels), origin);
  count = std::min(count, std::ssize(labels));
  for (std::int64_t i = 0; i < count; ++i) {
    append_label(labels[i], origin, i, images);
  }
  append_pixels(std::string_view(pixels).substr(0, count * kCifarImageBytes), images);
}

std::optional<fs::path> find_cifar10(const fs::path& path) {
  if (!fs::is_directory(path)) {
    return path;
  }
  for (const fs::path& folder :
       {path, path / "cifar-10-batches-bin", path / "cifar-10-batches-py"}) {
    if (std::ranges::any_of(batch_file_names(), [&](const std::string& name) {
          return fs::is_regular_file(folder / name);
        })) {
      return folder;
    }
  }
  for (const std::string stem : {"cifar-10-binary", "cifar-10-python"}) {
    for (const char* extension : {".tar.gz", ".tgz", ".tar"}) {
      if (fs::path archive = path / (stem + extension); fs::is_regular_file(archive)) {
        return archive;
      }
    }
  }
  return std::nullopt;
}

ImageDataset read_cifar10(const fs::path& place, const DataRequest& request) {
  const auto train = std::span(kBatchNames).first(request.test_only ? 0 : kBatchNames.size() - 1);
  BatchFiles files(place);
  return {.name = "cifar10",
          .classes = kCifarClasses,
          .train = files.read_split(train, request.limits.train),
          .test = files.read_split(std::span(kBatchNames).last(1), request.limits.test)};
}

}  // namespace millrace::experiments::formats
