#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "experiments/data/formats/image_dataset.h"
#include "experiments/data/formats/image_file.h"

namespace millrace::experiments::formats {

/// Appends an image's planes, stretched to the shape `to`: bilinear, and averaged over the area
/// where it shrinks. A grey image fills every channel. The values keep their scale.
template <class From, class To>
void append_resized(std::span<const From> planes, const ImageShape& from, const ImageShape& to,
                    std::vector<To>& pixels);

/// Repeats grey in three channels, or makes one of three as Pillow does.
void set_channels(Images& images, std::int64_t channels);

/// Makes every image a square with this side.
void resize_dataset(ImageDataset& data, std::int64_t side, std::int64_t cache_bytes);

}  // namespace millrace::experiments::formats
