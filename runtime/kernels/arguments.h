#pragma once

// From the arguments of libtorch's operators to a Geometry. Each function gives nothing for
// arguments that are invalid, or that the kernels do not cover.

#include <c10/util/ArrayRef.h>

#include <optional>

#include "runtime/kernels/geometry.h"

namespace millrace::kernels {

/// Each list has one number for both axes, or one for each.
struct WindowArguments {
  c10::IntArrayRef stride;
  c10::IntArrayRef padding;
  c10::IntArrayRef dilation;
};

/// For one that is not transposed.
std::optional<Geometry> convolution_geometry(c10::IntArrayRef input, c10::IntArrayRef weight,
                                             const WindowArguments& arguments, Index groups);

/// For one that rounds its output's size down.
std::optional<Geometry> pooling_geometry(c10::IntArrayRef input, c10::IntArrayRef window,
                                         WindowArguments arguments);

}  // namespace millrace::kernels
