#include "experiments/datasets/recognition.h"

#include <millrace/error.h>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "experiments/datasets/cifar10.h"
#include "experiments/datasets/mnist.h"
#include "experiments/datasets/refusal.h"
#include "experiments/datasets/split_folders.h"
#include "experiments/datasets/tar.h"

namespace millrace::experiments::datasets {
namespace {

namespace fs = std::filesystem;

void refuse_cifar100(const fs::path& folder) {
  for (const char* name : {"cifar-100-binary", "cifar-100-python", "cifar-100-binary.tar.gz",
                           "cifar-100-python.tar.gz", "fine_label_names.txt"}) {
    if (fs::exists(folder / name)) {
      refuse(folder, "holds CIFAR-100, and only CIFAR-10 can be read");
    }
  }
}

fs::path locate_named(const std::string& name, const fs::path& path) {
  if (name == "cifar10") {
    if (const auto place = find_cifar10(path)) {
      return *place;
    }
    refuse_cifar100(path);
    refuse(path,
           "holds neither CIFAR-10's batch files, nor their folder, nor their archive; "
           "--download fetches them");
  }
  if (name != "folder" && name != "mnist" && name != "fashion-mnist") {
    throw InvalidArgument(fmt::format("there is no data set named '{}'", name));
  }
  if (!fs::is_directory(path)) {
    refuse(path, fmt::format("is a file, and --dataset {} takes a folder", name));
  }
  if (name == "folder") {
    return find_image_folder(path).value_or(path);
  }
  if (const auto place = find_mnist(path, name)) {
    return *place;
  }
  refuse(path, fmt::format("holds no files such as t10k-images-idx3-ubyte.gz, nor does {}; "
                           "--download fetches them",
                           torchvision_folder(path, name).string()));
}

std::vector<Location> everything_in(const fs::path& path) {
  std::vector<Location> found;
  if (const auto place = find_cifar10(path);
      place && (fs::is_directory(path) || is_archive(path))) {
    found.push_back({"cifar10", *place});
  }
  if (!fs::is_directory(path)) {
    return found;
  }
  const auto digits = find_mnist(path, "mnist");
  const auto clothes = find_mnist(path, "fashion-mnist");
  for (const auto& place : {digits, clothes == digits ? std::nullopt : clothes}) {
    if (place) {
      found.push_back({guess_mnist_name(*place), *place});
    }
  }
  // Pictures lie about in many folders, so they count only where there is nothing else.
  if (const auto place = found.empty() ? find_image_folder(path) : std::nullopt) {
    found.push_back({"folder", *place});
  }
  return found;
}

}  // namespace

Location locate_dataset(const DataRequest& request) {
  const std::string& name = request.name;
  const fs::path& path = request.path;
  if (!fs::exists(path)) {
    refuse(path, "does not exist; --download fetches cifar10, mnist or fashion-mnist into it");
  }
  // A folder to predict is taken whole, whatever lies further down.
  if (request.predicts && (name.empty() || name == "folder") && holds_image(path)) {
    return {"folder", path};
  }
  if (!name.empty()) {
    return {name, locate_named(name, path)};
  }
  const std::vector<Location> found = everything_in(path);
  if (found.empty() && request.is_final_test && fs::is_directory(path) &&
      (holds_image(path) || !subfolders_with_images(path).empty())) {
    return {"folder", path};
  }
  if (found.empty()) {
    refuse_cifar100(path);
    refuse(path,
           "is not recognised as a data set: cifar10 (batch files or their .tar.gz), mnist or "
           "fashion-mnist (IDX files), folder (a folder of images for each class) or "
           "tensors (safetensors files of inputs and targets)");
  }
  if (found.size() > 1) {
    std::vector<std::string> names;
    for (const Location& each : found) {
      names.push_back(fmt::format("{} in {}", each.name, each.place.string()));
    }
    refuse(path, fmt::format("holds more than one data set ({}); choose with --dataset",
                             fmt::join(names, ", ")));
  }
  return found[0];
}

}  // namespace millrace::experiments::datasets
