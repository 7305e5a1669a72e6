#pragma once

#include "experiments/data/formats/image_dataset.h"

namespace millrace::experiments {

/// The built-in data set: 32×32 colour images of ten kinds of figure, among clutter, at any
/// position, size and angle. An image depends only on its split and its index.
ImageDataset make_shapes(const SampleLimits& limits);

}  // namespace millrace::experiments
