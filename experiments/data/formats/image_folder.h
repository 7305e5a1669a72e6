#pragma once

#include <filesystem>
#include <optional>

#include "experiments/data/formats/image_dataset.h"

namespace millrace::experiments::formats {

/// The folder with the splits or the classes: `path`, or the only one below it that has any.
std::optional<std::filesystem::path> find_image_folder(const std::filesystem::path& path);

/// The size, channels and depth of the images follow from all of the files, whatever the request's
/// limits.
ImageDataset read_image_folder(const std::filesystem::path& folder, const DataRequest& request);

}  // namespace millrace::experiments::formats
