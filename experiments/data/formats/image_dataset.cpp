#include "experiments/data/formats/image_dataset.h"

#include <millrace/error.h>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <optional>
#include <string_view>
#include <vector>

#include "experiments/data/formats/archive.h"
#include "experiments/data/formats/cifar10.h"
#include "experiments/data/formats/class_folders.h"
#include "experiments/data/formats/image_folder.h"
#include "experiments/data/formats/limits.h"
#include "experiments/data/formats/mnist.h"
#include "experiments/data/formats/resize.h"

namespace millrace::experiments {
namespace {

namespace fs = std::filesystem;

struct Location {
  /// cifar10, mnist, fashion-mnist or folder.
  std::string name;
  /// What that kind's reader takes.
  std::filesystem::path place;
};

void refuse_cifar100(const fs::path& folder) {
  for (const char* name : {"cifar-100-binary", "cifar-100-python", "cifar-100-binary.tar.gz",
                           "cifar-100-python.tar.gz", "fine_label_names.txt"}) {
    if (fs::exists(folder / name)) {
      formats::refuse(folder, "holds CIFAR-100, and only CIFAR-10 can be read");
    }
  }
}

fs::path locate_named(const std::string& name, const fs::path& path) {
  if (name == "cifar10") {
    if (const auto place = formats::find_cifar10(path)) {
      return *place;
    }
    refuse_cifar100(path);
    formats::refuse(path,
                    "holds neither CIFAR-10's batch files, nor their folder, nor their archive; "
                    "--download fetches them");
  }
  if (name != "folder" && name != "mnist" && name != "fashion-mnist") {
    throw InvalidArgument(fmt::format("there is no data set named '{}'", name));
  }
  if (!fs::is_directory(path)) {
    formats::refuse(path, fmt::format("is a file, and --dataset {} takes a folder", name));
  }
  if (name == "folder") {
    return formats::find_image_folder(path).value_or(path);
  }
  if (const auto place = formats::find_mnist(path, name)) {
    return *place;
  }
  formats::refuse(path,
                  fmt::format("holds no files such as t10k-images-idx3-ubyte.gz, nor does {}; "
                              "--download fetches them",
                              formats::torchvision_folder(path, name).string()));
}

std::vector<Location> everything_in(const fs::path& path) {
  std::vector<Location> found;
  if (const auto place = formats::find_cifar10(path);
      place && (fs::is_directory(path) || formats::is_archive(path))) {
    found.push_back({"cifar10", *place});
  }
  if (!fs::is_directory(path)) {
    return found;
  }
  const auto digits = formats::find_mnist(path, "mnist");
  const auto clothes = formats::find_mnist(path, "fashion-mnist");
  for (const auto& place : {digits, clothes == digits ? std::nullopt : clothes}) {
    if (place) {
      found.push_back({formats::guess_mnist_name(*place), *place});
    }
  }
  // Pictures lie about in many folders, so they count only where there is nothing else.
  if (const auto place = found.empty() ? formats::find_image_folder(path) : std::nullopt) {
    found.push_back({"folder", *place});
  }
  return found;
}

/// Finds the named data set at or below the path, or with no name the only one that is there.
Location locate_dataset(const DataRequest& request) {
  const std::string& name = request.name;
  const fs::path& path = request.path;
  if (!fs::exists(path)) {
    formats::refuse(path,
                    "does not exist; --download fetches cifar10, mnist or fashion-mnist into it");
  }
  // A folder to predict is taken whole, whatever lies further down.
  if (request.predicts && (name.empty() || name == "folder") && formats::holds_image(path)) {
    return {"folder", path};
  }
  if (!name.empty()) {
    return {name, locate_named(name, path)};
  }
  const std::vector<Location> found = everything_in(path);
  if (found.empty() && request.is_final_test && fs::is_directory(path) &&
      (formats::holds_image(path) || !formats::subfolders_with_images(path).empty())) {
    return {"folder", path};
  }
  if (found.empty()) {
    refuse_cifar100(path);
    formats::refuse(
        path,
        "is not recognised as a data set: cifar10 (batch files or their .tar.gz), mnist or "
        "fashion-mnist (IDX files), folder (a folder of images for each class) or "
        "tensors (safetensors files of inputs and targets)");
  }
  if (found.size() > 1) {
    std::vector<std::string> names;
    for (const Location& each : found) {
      names.push_back(fmt::format("{} in {}", each.name, each.place.string()));
    }
    formats::refuse(path, fmt::format("holds more than one data set ({}); choose with --dataset",
                                      fmt::join(names, ", ")));
  }
  return found[0];
}

std::int64_t apply_limit(std::string_view flag, std::optional<std::int64_t> limit,
                         std::int64_t available) {
  const std::int64_t count = limit.value_or(available);
  if (count > available) {
    throw InvalidArgument(
        fmt::format("{} {} asks for more than the data set has; give {} or fewer, or leave it out",
                    flag, count, available));
  }
  return count;
}

ImageDataset generate_dataset(const DataRequest& request) {
  if (!request.name.empty() && request.name != "shapes") {
    throw InvalidArgument(
        fmt::format("--dataset {} is not built in; give its folder with --data", request.name));
  }
  return make_shapes({request.test_only ? 0 : request.limits.train, request.limits.test});
}

ImageDataset read_dataset(const DataRequest& request) try {
  if (request.name == "shapes") {
    throw InvalidArgument("--dataset shapes is generated and reads no files; leave out --data");
  }
  const auto [name, place] = locate_dataset(request);
  ImageDataset data = name == "cifar10"  ? formats::read_cifar10(place, request)
                      : name == "folder" ? formats::read_image_folder(place, request)
                                         : formats::read_mnist(place, name, request);
  if (data.test.size() == 0) {
    formats::refuse(place, "has no test images");
  }
  if (data.train.size() == 0 && !request.test_only) {
    formats::refuse(place, "has no training images");
  }
  // A reader that runs out of images gives those that there are.
  apply_limits(request.limits, {data.train.size(), data.test.size()});
  return data;
} catch (const std::filesystem::filesystem_error& error) {
  const std::filesystem::path& path = error.path1().empty() ? request.path : error.path1();
  formats::refuse(path, "cannot be read: " + error.code().message());
}

}  // namespace

SampleCounts apply_limits(const SampleLimits& limits, const SampleCounts& available) {
  return {.train = apply_limit("--samples", limits.train, available.train),
          .test = apply_limit("--test-samples", limits.test, available.test)};
}

ImageDataset load_dataset(const DataRequest& request) {
  if (request.resolution.value_or(1) < 1) {
    throw InvalidArgument(fmt::format("--resolution {} is not positive", *request.resolution));
  }
  if (const std::int64_t side = request.resolution.value_or(1);
      side > formats::kMaxImagePixels / side) {
    throw InvalidArgument(fmt::format("--resolution {} is more than the limit of {} million pixels",
                                      side, formats::kMaxImagePixels / 1'000'000));
  }
  DataRequest needed = request;
  if (request.test_only) {
    needed.limits.train.reset();
  }
  ImageDataset data = request.path.empty() ? generate_dataset(needed) : read_dataset(needed);
  if (request.resolution) {
    formats::resize_dataset(data, *request.resolution, request.cache_bytes);
  }
  return data;
}

}  // namespace millrace::experiments
