#pragma once

#include "runtime/kernels/range.h"

namespace millrace::kernels {

/// A window that slides along one axis of an image. A tap is a place in the window.
struct Axis {
  Index input;
  Index taps;
  Index stride;
  Index padding;

  [[nodiscard]] bool valid() const {
    constexpr Index kFarFromOverflow = 1 << 16;
    return taps > 0 && Range{1, kFarFromOverflow}.contains(stride) &&
           Range{0, kFarFromOverflow}.contains(padding) && input + (2 * padding) >= taps;
  }
  [[nodiscard]] bool is_point() const { return input == 1 && taps == 1 && padding == 0; }
  [[nodiscard]] Index output() const { return ((input + (2 * padding) - taps) / stride) + 1; }
  [[nodiscard]] Index input_at(Index output, Index tap) const {
    return (output * stride) + tap - padding;
  }

  /// The part of the image in an output's window.
  [[nodiscard]] Range inputs_of(Index output) const {
    return {std::max<Index>(input_at(output, 0), 0), std::min(input_at(output, taps), input)};
  }
  /// The outputs for which a tap meets the image.
  [[nodiscard]] Range outputs_of(Index tap) const {
    const auto first_from = [&](Index position) {
      return std::clamp<Index>(divide_up(position + padding - tap, stride), 0, output());
    };
    return {first_from(0), first_from(input)};
  }
  /// Taps outside this range only ever meet padding.
  [[nodiscard]] Range live_taps() const {
    return {std::clamp<Index>(-input_at(output() - 1, 0), 0, taps),
            std::min(input + padding, taps)};
  }
};

/// The sizes of a convolution. Its input is laid out as [images, y, x, channels], its output as
/// [images, y, x, filters], and its weight as [filters, y, x, channels].
struct Geometry {
  Index images;
  Index channels;
  Index filters;
  Axis y;
  Axis x;
  /// Each filter then sees only the channel of its number, and the weight is [filters, y, x].
  bool is_depthwise = false;

  [[nodiscard]] Index taps() const { return y.taps * x.taps; }
  [[nodiscard]] Index filter_size() const { return taps() * (is_depthwise ? 1 : channels); }
  [[nodiscard]] Index output_pixels() const { return images * y.output() * x.output(); }
  /// Of one pass, padding included.
  [[nodiscard]] Index multiplications() const { return output_pixels() * filters * filter_size(); }
  [[nodiscard]] Index cycles() const { return multiplications() / (is_depthwise ? 4 : 16); }
};

/// The three passes of a convolution. The first two take a source (the input, or the output's
/// gradient) and the weight. The third takes the output's gradient and the input.
enum class Pass : std::uint8_t { output, input_gradient, weight_gradient };

}  // namespace millrace::kernels
