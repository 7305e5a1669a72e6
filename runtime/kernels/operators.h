#pragma once

// Each function takes the arguments of libtorch's operator of that name. It returns nothing, and
// has changed nothing, if the call is one to leave to libtorch; every invalid call is.

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>
#include <tuple>

namespace millrace::kernels {

/// Set by `OwnKernels`.
inline thread_local bool even_if_slower = false;

using OptionalTensor = std::optional<at::Tensor>;
using TwoTensors = std::tuple<at::Tensor, at::Tensor>;
using ThreeTensors = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

std::optional<at::Tensor> convolution(const at::Tensor& input, const at::Tensor& weight,
                                      const OptionalTensor& bias, c10::SymIntArrayRef stride,
                                      c10::SymIntArrayRef padding, c10::SymIntArrayRef dilation,
                                      bool transposed, c10::SymIntArrayRef output_padding,
                                      const c10::SymInt& groups);

std::optional<ThreeTensors> convolution_backward(
    const at::Tensor& output_gradient, const at::Tensor& input, const at::Tensor& weight,
    at::OptionalSymIntArrayRef bias_sizes, c10::SymIntArrayRef stride, c10::SymIntArrayRef padding,
    c10::SymIntArrayRef dilation, bool transposed, c10::SymIntArrayRef output_padding,
    const c10::SymInt& groups, std::array<bool, 3> wanted);

std::optional<ThreeTensors> native_batch_norm(const at::Tensor& input, const OptionalTensor& weight,
                                              const OptionalTensor& bias,
                                              const OptionalTensor& running_mean,
                                              const OptionalTensor& running_variance, bool training,
                                              double momentum, double epsilon);

std::optional<ThreeTensors> native_batch_norm_backward(
    const at::Tensor& output_gradient, const at::Tensor& input, const OptionalTensor& weight,
    const OptionalTensor& running_mean, const OptionalTensor& running_variance,
    const OptionalTensor& mean, const OptionalTensor& inverse_deviation, bool training,
    double epsilon, std::array<bool, 3> wanted);

std::optional<ThreeTensors> native_group_norm_backward(
    const at::Tensor& output_gradient, const at::Tensor& input, const at::Tensor& mean,
    const at::Tensor& inverse_deviation, const OptionalTensor& weight, const c10::SymInt& images,
    const c10::SymInt& channels, const c10::SymInt& pixels, std::int64_t groups,
    std::array<bool, 3> wanted);

std::optional<TwoTensors> max_pool2d_with_indices(const at::Tensor& input, at::IntArrayRef window,
                                                  at::IntArrayRef stride, at::IntArrayRef padding,
                                                  at::IntArrayRef dilation, bool ceil_mode);

std::optional<at::Tensor> threshold_backward(const at::Tensor& output_gradient,
                                             const at::Tensor& input, const at::Scalar& threshold);

}  // namespace millrace::kernels
