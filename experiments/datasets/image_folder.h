#pragma once

#include <filesystem>

#include "experiments/datasets/dataset.h"

namespace millrace::experiments::datasets {

/// The size, channels and depth of the images follow from all of the files, whatever the request's
/// limits.
Dataset read_image_folder(const std::filesystem::path& folder, const DataRequest& request);

}  // namespace millrace::experiments::datasets
