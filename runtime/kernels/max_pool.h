#pragma once

// The Geometry has as many filters as channels. An index is the number of a pixel in its image.

#include <cstdint>

#include "runtime/kernels/geometry.h"

namespace millrace::kernels {

void max_pool(const Geometry& g, const float* input, float* output, std::int32_t* indices);

void max_pool_backward(const Geometry& g, const float* output_gradient, const std::int32_t* indices,
                       float* input_gradient);

}  // namespace millrace::kernels
