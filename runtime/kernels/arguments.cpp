#include "runtime/kernels/arguments.h"

#include <limits>

namespace millrace::kernels {
namespace {

bool is_pair(c10::IntArrayRef option) { return option.size() == 1 || option.size() == 2; }

bool is_dilated(Index taps, Index dilation) { return taps == 1 ? dilation < 1 : dilation != 1; }

std::optional<Geometry> geometry_of(c10::IntArrayRef input, Index filters, c10::IntArrayRef window,
                                    const WindowArguments& arguments) {
  const auto [stride, padding, dilation] = arguments;
  if (input.size() != 4 || !is_pair(window) || !is_pair(stride) || !is_pair(padding) ||
      !is_pair(dilation) || is_dilated(window.front(), dilation.front()) ||
      is_dilated(window.back(), dilation.back())) {
    return std::nullopt;
  }
  const Geometry g{.images = input[0],
                   .channels = input[1],
                   .filters = filters,
                   .y = {input[2], window.front(), stride.front(), padding.front()},
                   .x = {input[3], window.back(), stride.back(), padding.back()}};
  const bool has_numbers = std::ranges::count(input, 0) == 0 && filters > 0;
  return has_numbers && g.y.valid() && g.x.valid() ? std::optional(g) : std::nullopt;
}

}  // namespace

std::optional<Geometry> convolution_geometry(c10::IntArrayRef input, c10::IntArrayRef weight,
                                             const WindowArguments& arguments, Index groups) {
  std::optional<Geometry> g =
      weight.size() == 4 ? geometry_of(input, weight[0], weight.slice(2), arguments) : std::nullopt;
  if (!g) {
    return std::nullopt;
  }
  g->is_depthwise = groups > 1;
  const bool fits = g->is_depthwise
                        ? weight[1] == 1 && groups == g->channels && groups == g->filters
                        : weight[1] == g->channels && groups == 1;
  return fits ? g : std::nullopt;
}

std::optional<Geometry> pooling_geometry(c10::IntArrayRef input, c10::IntArrayRef window,
                                         WindowArguments arguments) {
  arguments.stride = arguments.stride.empty() ? window : arguments.stride;
  const std::optional<Geometry> g =
      input.size() == 4 ? geometry_of(input, input[1], window, arguments) : std::nullopt;
  const bool fits = g && g->y.padding <= g->y.taps / 2 && g->x.padding <= g->x.taps / 2 &&
                    g->y.input * g->x.input <= std::numeric_limits<std::int32_t>::max();
  return fits ? g : std::nullopt;
}

}  // namespace millrace::kernels
