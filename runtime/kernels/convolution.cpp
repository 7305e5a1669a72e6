#include "runtime/kernels/convolution.h"

#include <ATen/Parallel.h>

#include "runtime/kernels/matrix_product.h"
#include "runtime/kernels/stencil.h"
#include "runtime/kernels/weight_gradient.h"
#include "runtime/kernels/winograd.h"

namespace millrace::kernels {
namespace {

bool is_matrix_product(const Geometry& g) {
  const auto is_pointwise = [](const Axis& axis) {
    return axis.taps == 1 && axis.padding == 0 && axis.output() == axis.input;
  };
  return is_pointwise(g.y) && is_pointwise(g.x) && !g.is_depthwise;
}

Convolution as_matrix_product(const Geometry& g, Pass pass) {
  return [pass, pixels = g.output_pixels(), channels = g.channels, filters = g.filters](
             const float* first, const float* second, const Output& output) {
    if (pass == Pass::output) {
      multiply_matrices({pixels, channels, filters}, {first, channels, 1}, {second, 1, channels},
                        output, filters);
    } else if (pass == Pass::input_gradient) {
      multiply_matrices({pixels, filters, channels}, {first, filters, 1}, {second, channels, 1},
                        output, channels);
    } else {
      multiply_matrices({filters, pixels, channels}, {first, 1, filters}, {second, channels, 1},
                        output, channels);
    }
  };
}

}  // namespace

Convolution plan_convolution(const Geometry& g, Pass pass, bool allows_large_patches) {
  if (is_matrix_product(g)) {
    return as_matrix_product(g, pass);
  }
  if (const auto winograd = WinogradConvolution::if_faster(g, pass, allows_large_patches)) {
    return std::bind_front(&WinogradConvolution::run, *winograd);
  }
  if (pass != Pass::weight_gradient) {
    return std::bind_front(&Stencil::apply, Stencil(g, pass));
  }
  if (g.is_depthwise) {
    return std::bind_front(&Stencil::sum_weight_gradient, Stencil(g, pass));
  }
  return std::bind_front(sum_weight_gradient, g);
}

bool beats_libtorch(const Geometry& g) {
  // For these, with a stride, libtorch 2.11's weight gradient writes beyond its memory.
  if (g.taps() == 1 && g.channels < kPanelWidth) {
    return true;
  }
  // With many threads, only calls that are mostly overhead are sure to gain.
  if (at::get_num_threads() > 4) {
    return g.multiplications() <= 4'000'000 || g.output_pixels() <= 32;
  }
  if (is_matrix_product(g)) {
    return beats_libtorch(ProductSizes{g.output_pixels(), g.channels, g.filters});
  }
  // oneDNN pays for each call with a look-up and a reordering of the weight, and then multiplies as
  // fast as the direct algorithm does.
  const bool fills_tiles = g.filters >= kPanelWidth;
  return g.is_depthwise || WinogradConvolution::if_faster(g, Pass::output, false) ||
         g.output_pixels() <= 256 ||
         g.multiplications() <= (fills_tiles ? 160'000'000 : 16'000'000);
}

}  // namespace millrace::kernels
