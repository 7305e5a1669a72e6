#include "experiments/datasets/cifar10.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <limits>
#include <span>
#include <string_view>
#include <utility>

#include "experiments/datasets/cifar_batch.h"
#include "experiments/datasets/limits.h"
#include "experiments/datasets/refusal.h"
#include "experiments/datasets/tar.h"
#include "runtime/util/file.h"

namespace millrace::experiments::datasets {
namespace {

namespace fs = std::filesystem;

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

Dataset read_cifar10(const fs::path& place, const DataRequest& request) {
  const auto train = std::span(kBatchNames).first(request.test_only ? 0 : kBatchNames.size() - 1);
  BatchFiles files(place);
  return {.name = "cifar10",
          .classes = kCifarClasses,
          .train = files.read_split(train, request.limits.train),
          .test = files.read_split(std::span(kBatchNames).last(1), request.limits.test)};
}

}  // namespace millrace::experiments::datasets
