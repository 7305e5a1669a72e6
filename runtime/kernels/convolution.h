#pragma once

#include <functional>

#include "runtime/kernels/geometry.h"
#include "runtime/kernels/product.h"

namespace millrace::kernels {

/// One pass, on dense memory laid out as its Geometry says. Only the weight's gradient can
/// accumulate, and only the other two have an epilogue.
using Convolution = std::function<void(const float* first, const float* second, const Output&)>;

/// Chooses the algorithm, by the sizes and the threads alone so that results repeat. Winograd's
/// large patches are faster than the small ones, and round about twice as much.
Convolution plan_convolution(const Geometry& g, Pass pass, bool allows_large_patches = false);

/// Whether that is expected to be faster than oneDNN.
bool beats_libtorch(const Geometry& g);

}  // namespace millrace::kernels
