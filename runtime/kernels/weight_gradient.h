#pragma once

#include "runtime/kernels/geometry.h"
#include "runtime/kernels/product.h"

namespace millrace::kernels {

/// By the direct algorithm, for a convolution that is not depthwise.
void sum_weight_gradient(const Geometry& g, const float* output_gradient, const float* input,
                         const Output& result);

}  // namespace millrace::kernels
