// Compiled once for each MILLRACE_TARGET, with its instruction set and its MILLRACE_LANES.

#include "runtime/kernels/simd/batch_norm.h"
#include "runtime/kernels/simd/copy.h"
#include "runtime/kernels/simd/depthwise.h"
#include "runtime/kernels/simd/map.h"
#include "runtime/kernels/simd/max_pool.h"
#include "runtime/kernels/simd/optimizer.h"
#include "runtime/kernels/simd/product.h"
#include "runtime/kernels/simd/winograd.h"

namespace millrace::kernels::MILLRACE_TARGET {

extern constexpr Microkernels kMicrokernels{
    .lanes = kLanes,
    .tile_size = kTileRows * kTileVectors * kLanes,
    .multiply = multiply,
    .multiply_many = multiply_many,
    .multiply_by_column = multiply_by_column,
    .correlate_by_column = correlate_by_column,
    .copy_to_panels = copy_to_panels,
    .transpose = transpose,
    .winograd = {Transforms<SmallPatches>::kTable, Transforms<LargePatches>::kTable},
    .sum_moments = sum_moments,
    .sum_pixels = sum_pixels,
    .normalize = normalize,
    .sum_gradient_moments = sum_gradient_moments,
    .normalize_backward = normalize_backward,
    .max_pool = max_pool,
    .map = map,
    .step_optimizer = step_optimizer,
};

}  // namespace millrace::kernels::MILLRACE_TARGET
