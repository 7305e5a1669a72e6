#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "experiments/data/formats/class_folders.h"
#include "experiments/data/formats/image_dataset.h"

// Which files of an image folder are for training and testing, and of which class.

namespace millrace::experiments::formats {

/// The folder with the splits or the classes: `path`, or the only one below it that has any.
std::optional<std::filesystem::path> find_image_folder(const std::filesystem::path& path);

struct SplitFiles {
  std::vector<std::string> classes{};
  std::vector<LabelledFile> train{};
  std::vector<LabelledFile> test{};
  // As in ImageDataset.
  std::vector<std::string> notes{};
  bool validates = false;
  std::string held_out_from{};
};

/// Throws InvalidArgument.
SplitFiles list_splits(const std::filesystem::path& folder, const DataRequest& request);

}  // namespace millrace::experiments::formats
