#include "runtime/kernels/operators.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/native_group_norm_backward.h>
#include <ATen/ops/threshold_backward.h>

#include "runtime/kernels/arguments.h"
#include "runtime/kernels/batch_norm.h"
#include "runtime/kernels/convolution.h"
#include "runtime/kernels/max_pool.h"

namespace millrace::kernels {
namespace {

constexpr at::MemoryFormat kChannelsLast = at::MemoryFormat::ChannelsLast;

/// Whether this is a tensor whose floats lie in the CPU's memory, and has some.
bool is_plain(const at::Tensor& tensor, Index dimensions) {
  return tensor.defined() && tensor.is_cpu() && tensor.layout() == at::kStrided &&
         !tensor.is_nested() && !tensor.key_set().has(c10::DispatchKey::Python) &&
         tensor.scalar_type() == at::kFloat && tensor.dim() == dimensions && tensor.numel() > 0;
}

/// Whether libtorch would answer these images with channels-last ones.
bool is_channels_last(const at::Tensor& images) {
  return images.suggest_memory_format() == kChannelsLast;
}

bool is_given(const OptionalTensor& tensor) { return tensor && tensor->defined(); }

bool is_absent_or_vector(const OptionalTensor& tensor, Index size) {
  return !is_given(tensor) ||
         (is_plain(*tensor, 1) && tensor->numel() == size && tensor->is_contiguous());
}

/// Null for a tensor that is not given.
float* floats(const OptionalTensor& tensor) {
  return is_given(tensor) ? static_cast<float*>(tensor->data_ptr()) : nullptr;
}

/// Images of one pixel are the same in both formats, but later operators heed which they claim.
at::Tensor new_images(at::IntArrayRef sizes, at::MemoryFormat format,
                      at::ScalarType type = at::kFloat) {
  return at::detail::empty_cpu(sizes, type, /*pin_memory=*/false, format);
}

at::Tensor new_vector(Index size) { return at::detail::empty_cpu({size}, at::kFloat); }

std::array<Index, 4> output_sizes(const Geometry& g) {
  return {g.images, g.filters, g.y.output(), g.x.output()};
}

at::MemoryFormat format_of(const at::Tensor& input, const at::Tensor& weight) {
  return is_channels_last(input) ? kChannelsLast : weight.suggest_memory_format();
}

std::optional<Geometry> geometry_if_ours(const at::Tensor& input, const at::Tensor& weight,
                                         c10::SymIntArrayRef stride, c10::SymIntArrayRef padding,
                                         c10::SymIntArrayRef dilation, bool transposed,
                                         c10::SymIntArrayRef output_padding,
                                         const c10::SymInt& groups) {
  const auto is_zero = [](const c10::SymInt& each) { return each == 0; };
  if (!is_plain(input, 4) || !is_plain(weight, 4) || transposed || output_padding.size() > 2 ||
      !std::ranges::all_of(output_padding, is_zero)) {
    return std::nullopt;
  }
  const WindowArguments window{C10_AS_INTARRAYREF_SLOW(stride), C10_AS_INTARRAYREF_SLOW(padding),
                               C10_AS_INTARRAYREF_SLOW(dilation)};
  const std::optional<Geometry> g =
      convolution_geometry(input.sizes(), weight.sizes(), window, groups.expect_int());
  const bool ours =
      g && (format_of(input, weight) == kChannelsLast || (g->y.is_point() && g->x.is_point())) &&
      (even_if_slower || beats_libtorch(*g));
  return ours ? g : std::nullopt;
}

Pixels pixels_of(const at::Tensor& images) {
  return {images.numel() / images.size(1), images.size(1)};
}

at::Tensor images_like(const at::Tensor& images) {
  return new_images(images.sizes(),
                    images.is_contiguous() ? at::MemoryFormat::Contiguous : kChannelsLast);
}

template <class... Vectors>
bool can_normalize(const at::Tensor& input, const Vectors&... vectors) {
  return is_plain(input, 4) && input.size(1) > 1 && input.is_contiguous(kChannelsLast) &&
         (is_absent_or_vector(vectors, input.size(1)) && ...);
}

}  // namespace

std::optional<at::Tensor> convolution(const at::Tensor& input, const at::Tensor& weight,
                                      const OptionalTensor& bias, c10::SymIntArrayRef stride,
                                      c10::SymIntArrayRef padding, c10::SymIntArrayRef dilation,
                                      bool transposed, c10::SymIntArrayRef output_padding,
                                      const c10::SymInt& groups) {
  const std::optional<Geometry> g = geometry_if_ours(input, weight, stride, padding, dilation,
                                                     transposed, output_padding, groups);
  if (!g || !is_absent_or_vector(bias, g->filters)) {
    return std::nullopt;
  }
  at::Tensor output = new_images(output_sizes(*g), format_of(input, weight));
  plan_convolution(*g, Pass::output)(floats(input.contiguous(kChannelsLast)),
                                     floats(weight.contiguous(kChannelsLast)),
                                     {.data = floats(output), .epilogue = {.bias = floats(bias)}});
  return output;
}

std::optional<ThreeTensors> convolution_backward(
    const at::Tensor& output_gradient, const at::Tensor& input, const at::Tensor& weight,
    at::OptionalSymIntArrayRef /*bias_sizes*/, c10::SymIntArrayRef stride,
    c10::SymIntArrayRef padding, c10::SymIntArrayRef dilation, bool transposed,
    c10::SymIntArrayRef output_padding, const c10::SymInt& groups, std::array<bool, 3> wanted) {
  const std::optional<Geometry> g = geometry_if_ours(input, weight, stride, padding, dilation,
                                                     transposed, output_padding, groups);
  if (!g || !is_plain(output_gradient, 4) || !output_gradient.sizes().equals(output_sizes(*g))) {
    return std::nullopt;
  }
  const at::Tensor gradient = output_gradient.contiguous(kChannelsLast);
  ThreeTensors gradients;
  auto& [of_input, of_weight, of_bias] = gradients;
  if (wanted[2]) {
    of_bias = new_vector(g->filters);
    sum_pixels(pixels_of(gradient), floats(gradient), 1, {floats(of_bias)});
  }
  if (wanted[1]) {
    of_weight = new_images(weight.sizes(), format_of(input, weight));
    plan_convolution(*g, Pass::weight_gradient)(
        floats(gradient), floats(input.contiguous(kChannelsLast)), {floats(of_weight)});
  }
  // Last, so that the next layer finds it in the cache.
  if (wanted[0]) {
    of_input = new_images(input.sizes(), format_of(input, weight));
    plan_convolution(*g, Pass::input_gradient)(
        floats(gradient), floats(weight.contiguous(kChannelsLast)), {floats(of_input)});
  }
  return gradients;
}

std::optional<ThreeTensors> native_batch_norm(const at::Tensor& input, const OptionalTensor& weight,
                                              const OptionalTensor& bias,
                                              const OptionalTensor& running_mean,
                                              const OptionalTensor& running_variance, bool training,
                                              double momentum, double epsilon) {
  if (!can_normalize(input, weight, bias, running_mean, running_variance) ||
      is_given(running_mean) != is_given(running_variance) || !(epsilon > 0) ||
      (training ? pixels_of(input).count == 1 : !is_given(running_mean))) {
    return std::nullopt;
  }
  const Pixels pixels = pixels_of(input);
  const at::Tensor mean = training ? new_vector(pixels.channels) : *running_mean;
  const at::Tensor inverse_deviation = new_vector(pixels.channels);
  if (training) {
    take_statistics(pixels, floats(input), epsilon,
                    {floats(running_mean), floats(running_variance), momentum}, floats(mean),
                    floats(inverse_deviation));
  } else {
    invert_deviations(pixels.channels, floats(running_variance), epsilon,
                      floats(inverse_deviation));
  }
  const at::Tensor output = images_like(input);
  normalize({pixels, floats(input), floats(mean), floats(inverse_deviation), floats(weight),
             floats(bias)},
            nullptr, floats(output));
  return training ? ThreeTensors{output, mean, inverse_deviation}
                  : ThreeTensors{output, new_vector(0), new_vector(0)};
}

std::optional<ThreeTensors> native_batch_norm_backward(
    const at::Tensor& output_gradient, const at::Tensor& input, const OptionalTensor& weight,
    const OptionalTensor& /*running_mean*/, const OptionalTensor& /*running_variance*/,
    const OptionalTensor& mean, const OptionalTensor& inverse_deviation, bool training,
    double /*epsilon*/, std::array<bool, 3> wanted) {
  if (!training || !is_given(mean) || !is_given(inverse_deviation) ||
      !can_normalize(input, weight, mean, inverse_deviation) || !is_plain(output_gradient, 4) ||
      output_gradient.sizes() != input.sizes()) {
    return std::nullopt;
  }
  const Pixels pixels = pixels_of(input);
  const at::Tensor of_input = wanted[0] ? images_like(input) : at::Tensor();
  const at::Tensor of_weight = wanted[1] ? new_vector(pixels.channels) : at::Tensor();
  const at::Tensor of_bias = wanted[2] ? new_vector(pixels.channels) : at::Tensor();
  normalize_backward(
      {pixels, floats(input), floats(mean), floats(inverse_deviation), floats(weight), nullptr},
      floats(output_gradient.contiguous(kChannelsLast)), nullptr,
      {floats(of_input), {floats(of_weight)}, {floats(of_bias)}});
  return ThreeTensors{of_input, of_weight, of_bias};
}

std::optional<ThreeTensors> native_group_norm_backward(
    const at::Tensor& output_gradient, const at::Tensor& input, const at::Tensor& mean,
    const at::Tensor& inverse_deviation, const OptionalTensor& weight, const c10::SymInt& images,
    const c10::SymInt& channels, const c10::SymInt& pixels, std::int64_t groups,
    std::array<bool, 3> wanted) {
  if (wanted[0] || !input.is_cpu() ||
      input.suggest_memory_format() == at::MemoryFormat::Contiguous) {
    return std::nullopt;
  }
  // libtorch 2.11's channels-last kernel writes the input's gradient even if it has no memory.
  ThreeTensors gradients = at::native_group_norm_backward_symint(
      output_gradient, input, mean, inverse_deviation, weight, images, channels, pixels, groups,
      {true, wanted[1], wanted[2]});
  std::get<0>(gradients).reset();
  return gradients;
}

std::optional<TwoTensors> max_pool2d_with_indices(const at::Tensor& input, at::IntArrayRef window,
                                                  at::IntArrayRef stride, at::IntArrayRef padding,
                                                  at::IntArrayRef dilation, bool ceil_mode) {
  const std::optional<Geometry> g =
      is_plain(input, 4) && is_channels_last(input) && !ceil_mode
          ? pooling_geometry(input.sizes(), window, {stride, padding, dilation})
          : std::nullopt;
  if (!g) {
    return std::nullopt;
  }
  const at::Tensor output = new_images(output_sizes(*g), kChannelsLast);
  const at::Tensor indices = new_images(output.sizes(), kChannelsLast, at::kInt);
  max_pool(*g, floats(input.contiguous(kChannelsLast)), floats(output),
           indices.mutable_data_ptr<std::int32_t>());
  return TwoTensors{output, new_images(output.sizes(), kChannelsLast, at::kLong).copy_(indices)};
}

std::optional<at::Tensor> threshold_backward(const at::Tensor& output_gradient,
                                             const at::Tensor& input, const at::Scalar& threshold) {
  if (!is_plain(input, 4) || !is_plain(output_gradient, 4) || !input.is_contiguous(kChannelsLast) ||
      output_gradient.is_contiguous(kChannelsLast) || output_gradient.sizes() != input.sizes()) {
    return std::nullopt;
  }
  // A gradient that comes back through `flatten` or a mean is in another layout. libtorch would
  // then take a branch for each element, which costs far more than this copy.
  return at::threshold_backward(output_gradient.contiguous(kChannelsLast), input, threshold);
}

}  // namespace millrace::kernels
