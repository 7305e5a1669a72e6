#pragma once

#include <filesystem>

#include "experiments/data/formats/image_dataset.h"

namespace millrace::experiments::formats {

/// The size, channels and depth of the images follow from all of the files, whatever the request's
/// limits.
ImageDataset read_image_folder(const std::filesystem::path& folder, const DataRequest& request);

}  // namespace millrace::experiments::formats
