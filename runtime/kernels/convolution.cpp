#include <ATen/Parallel.h>

#include "runtime/kernels/moments.h"
#include "runtime/kernels/operators.h"
#include "runtime/kernels/passes.h"
#include "runtime/kernels/product.h"

namespace millrace::kernels {
namespace {

at::MemoryFormat format_of(const at::Tensor& input, const at::Tensor& weight) {
  return is_channels_last(input) ? kChannelsLast : weight.suggest_memory_format();
}

/// oneDNN pays for each call with a look-up and a reordering of the weight, and then multiplies as
/// fast as the direct algorithm does. The rule goes by sizes alone, so that results repeat.
bool beats_libtorch(const Geometry& g) {
  // With many threads, only calls that are mostly overhead are sure to gain.
  if (at::get_num_threads() > 4) {
    return g.multiplications() <= 4'000'000 || g.output_pixels() <= 32;
  }
  const bool fills_tiles = std::min(g.channels, g.filters) >= kPanelWidth;
  return winograd::suits(g) || g.output_pixels() <= 256 ||
         g.multiplications() <= (fills_tiles ? 160'000'000 : 16'000'000);
}

/// A network's first layer has too few channels to fill the vectors of its weight's gradient.
bool backward_beats_libtorch(const Geometry& g) {
  return g.channels > 4 || g.filters < kPanelWidth || g.output_pixels() < 4096;
}

std::optional<Geometry> geometry_if_ours(const at::Tensor& input, const at::Tensor& weight,
                                         c10::SymIntArrayRef stride, c10::SymIntArrayRef padding,
                                         c10::SymIntArrayRef dilation, bool transposed,
                                         c10::SymIntArrayRef output_padding,
                                         const c10::SymInt& groups) {
  if (!is_plain(input, 4) || !is_plain(weight, 4) || input.size(1) != weight.size(1) ||
      !is_pair(stride) || !is_pair(padding) || !is_pair_of(dilation, 1) || transposed ||
      !is_pair_of(output_padding, 0) || groups != 1) {
    return std::nullopt;
  }
  const Geometry geometry{
      .images = input.size(0),
      .channels = input.size(1),
      .filters = weight.size(0),
      .y = {input.size(2), weight.size(2), stride.front().expect_int(),
            padding.front().expect_int()},
      .x = {input.size(3), weight.size(3), stride.back().expect_int(), padding.back().expect_int()},
  };
  const bool one_pixel = geometry.y.is_point() && geometry.x.is_point();
  const bool ours = (format_of(input, weight) == kChannelsLast || one_pixel) &&
                    geometry.y.valid() && geometry.x.valid() &&
                    (even_if_slower || beats_libtorch(geometry));
  return ours ? std::optional(geometry) : std::nullopt;
}

std::array<Index, 4> output_sizes(const Geometry& geometry) {
  return {geometry.images, geometry.filters, geometry.y.output(), geometry.x.output()};
}

}  // namespace

std::optional<at::Tensor> convolution(const at::Tensor& input, const at::Tensor& weight,
                                      const OptionalTensor& bias, c10::SymIntArrayRef stride,
                                      c10::SymIntArrayRef padding, c10::SymIntArrayRef dilation,
                                      bool transposed, c10::SymIntArrayRef output_padding,
                                      const c10::SymInt& groups) {
  const std::optional<Geometry> geometry = geometry_if_ours(
      input, weight, stride, padding, dilation, transposed, output_padding, groups);
  if (!geometry || !is_absent_or_vector(bias, geometry->filters)) {
    return std::nullopt;
  }
  const auto compute =
      winograd::suits(*geometry) ? winograd::compute_output : direct::compute_output;
  at::Tensor output = new_images(output_sizes(*geometry), format_of(input, weight));
  compute(*geometry, floats(input.contiguous(kChannelsLast)),
          floats(weight.contiguous(kChannelsLast)), floats_if_given(bias),
          output.mutable_data_ptr<float>());
  return output;
}

std::optional<ThreeTensors> convolution_backward(
    const at::Tensor& output_gradient, const at::Tensor& input, const at::Tensor& weight,
    at::OptionalSymIntArrayRef /*bias_sizes*/, c10::SymIntArrayRef stride,
    c10::SymIntArrayRef padding, c10::SymIntArrayRef dilation, bool transposed,
    c10::SymIntArrayRef output_padding, const c10::SymInt& groups, std::array<bool, 3> wanted) {
  const std::optional<Geometry> geometry = geometry_if_ours(
      input, weight, stride, padding, dilation, transposed, output_padding, groups);
  if (!geometry || !(even_if_slower || backward_beats_libtorch(*geometry)) ||
      !is_plain(output_gradient, 4) || !output_gradient.sizes().equals(output_sizes(*geometry))) {
    return std::nullopt;
  }
  const at::Tensor dense_gradient = output_gradient.contiguous(kChannelsLast);
  const float* const gradient = floats(dense_gradient);
  ThreeTensors gradients;
  auto& [of_input, of_weight, of_bias] = gradients;
  if (wanted[2]) {
    const Pixels pixels{geometry->output_pixels(), geometry->filters};
    of_bias = vector_of(moments(pixels, gradient, nullptr, gradient, nullptr).first);
  }
  if (wanted[1]) {
    const auto compute = winograd::suits(*geometry) ? winograd::compute_weight_gradient
                                                    : direct::compute_weight_gradient;
    of_weight = new_images(weight.sizes(), format_of(input, weight));
    compute(*geometry, gradient, floats(input.contiguous(kChannelsLast)),
            of_weight.mutable_data_ptr<float>());
  }
  // Last, so that the next layer finds it in the cache.
  if (wanted[0]) {
    const auto compute = winograd::suits(*geometry) ? winograd::compute_input_gradient
                                                    : direct::compute_input_gradient;
    of_input = new_images(input.sizes(), format_of(input, weight));
    compute(*geometry, gradient, floats(weight.contiguous(kChannelsLast)),
            of_input.mutable_data_ptr<float>());
  }
  return gradients;
}

}  // namespace millrace::kernels
