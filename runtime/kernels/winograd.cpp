// Winograd's algorithm needs 16 multiplications for a patch and a pair of channels, where the
// direct one needs 36. Between the transforms, each of the 16 points is a matrix product of its
// own.

#include "runtime/kernels/panels.h"
#include "runtime/kernels/parallel.h"
#include "runtime/kernels/passes.h"
#include "runtime/kernels/winograd_patches.h"

namespace millrace::kernels::winograd {
namespace {

constexpr Index kTaps = 9;
/// So few that their points stay in the cache from one step to the next.
constexpr Index kPatchesAtOnce = 48;

thread_local Scratch for_inputs;
thread_local Scratch for_outputs;

Index threads_of(const Geometry& g) { return threads_for(g.cycles() / 2); }

/// How far apart the rows of two taps or points begin. The spare row does what `skewed` does.
Index rows_each(const Geometry& g) { return g.channels + 1; }

/// The result has a row for each point and channel, and a column for each filter. `copy_tap` fills
/// rows of a single panel with the weights of one tap, from a given filter on.
template <class CopyTap>
const Panels& transformed_weight(const Geometry& g, const CopyTap& copy_tap) {
  thread_local Panels taps;
  thread_local Panels points;
  taps.reshape(kTaps * rows_each(g), kPanelWidth);
  points.reshape(kPoints * rows_each(g), g.filters);
  const Index step = rows_each(g) * kPanelWidth;
  for (Index filter = 0; filter < g.filters; filter += kPanelWidth) {
    for (Index tap = 0; tap < kTaps; ++tap) {
      copy_tap(taps, Range{tap * rows_each(g), (tap * rows_each(g)) + g.channels}, tap, filter);
    }
    transform<3, 4, from_weight>(Square<float>{taps.at(0, 0), 3 * step, step},
                                 {points.at(0, filter), 4 * step, step}, g.channels * kPanelWidth);
  }
  return points;
}

void convolve_patches(const Geometry& g, Range patches, const float* input, const Panels& weight,
                      const float* bias, float* output) {
  // The one point that `to_image` adds to all four pixels.
  constexpr Index kPointForBias = 5;
  const Points inputs(for_inputs, patches.size(), g.channels);
  const Points outputs(for_outputs, patches.size(), g.filters);
  const Lookahead lookahead(g, patches, input, output);
  transform_input(g, patches, input, inputs);
  for (Index point = 0; point < kPoints; ++point) {
    const Run run{.a = 0, .b = point * rows_each(g) * kPanelWidth, .terms = g.channels};
    Product product = weight.as_factor();
    product.runs = {&run, 1};
    product.bias = point == kPointForBias ? bias : nullptr;
    multiply(
        product,
        {{inputs.matrix(point), outputs.matrix(point)}, g.channels, g.filters, patches.size()});
    lookahead.fetch_share_of(point);
  }
  restore_output(g, patches, outputs, output);
}

void convolve(const Geometry& g, const float* input, const Panels& weight, const float* bias,
              float* output) {
  const Index threads = threads_of(g);
  in_parallel(threads, [&](Index thread) {
    for_each_block(Range{0, patches_of(g)}.part(thread, threads), kPatchesAtOnce, kTileRows,
                   [&](Range some) { convolve_patches(g, some, input, weight, bias, output); });
  });
}

void sum_over_patches(const Geometry& g, Range patches, const float* output_gradient,
                      const float* input, float* weight_gradient) {
  thread_local Scratch for_sums;
  const Points sums(for_sums, g.filters, g.channels);
  for_each_block(patches, kPatchesAtOnce, 1, [&](Range some) {
    const Points inputs(for_inputs, some.size(), g.channels);
    const Points gradients(for_outputs, some.size(), g.filters);
    const Lookahead lookahead(g, some, input, output_gradient);
    transform_input(g, some, input, inputs);
    transform_gradient(g, some, output_gradient, gradients);
    const Run run{.a = 0, .b = 0, .terms = some.size()};
    for (Index point = 0; point < kPoints; ++point) {
      const Product product{.b = inputs.matrix(point),
                            .columns = g.channels,
                            .runs = {&run, 1},
                            .a_step = g.filters,
                            .b_step = g.channels,
                            .accumulate = some.begin > patches.begin};
      multiply(product, {{gradients.matrix(point), sums.matrix(point)}, 1, g.channels, g.filters});
      lookahead.fetch_share_of(point);
    }
  });
  for (Index filter = 0; filter < g.filters; ++filter) {
    float* const taps = weight_gradient + (filter * g.filter_size());
    transform<4, 3, to_weight>(sums.square(filter), {taps, 3 * g.channels, g.channels}, g.channels);
  }
}

}  // namespace

bool suits(const Geometry& g) {
  const auto fits = [](const Axis& axis) {
    return axis.taps == 3 && axis.stride == 1 && axis.padding <= 2 && axis.input >= 4 &&
           axis.output() % 2 == 0;
  };
  // The transformed weight has to stay in the cache. One thread makes it while the others wait,
  // which takes enough patches to pay for.
  const Index widest = std::max(g.channels, g.filters);
  return fits(g.y) && fits(g.x) && g.channels % kPanelWidth == 0 && g.filters % kPanelWidth == 0 &&
         widest <= kMostChannels && 4 * patches_of(g) >= widest * threads_of(g);
}

void compute_output(const Geometry& g, const float* input, const float* weight, const float* bias,
                    float* output) {
  const auto copy_tap = [&](Panels& panel, Range rows, Index tap, Index filter) {
    panel.copy_transposed(rows, weight + (filter * g.filter_size()) + (tap * g.channels),
                          g.filter_size());
  };
  convolve(g, input, transformed_weight(g, copy_tap), bias, output);
}

void compute_input_gradient(const Geometry& g, const float* output_gradient, const float* weight,
                            float* input_gradient) {
  // This is a convolution too, with the taps in reverse and with channels and filters exchanged.
  const auto reversed = [](const Axis& axis) {
    return Axis{axis.output(), 3, 1, 2 - axis.padding};
  };
  const Geometry back{g.images, g.filters, g.channels, reversed(g.y), reversed(g.x)};
  const auto copy_tap = [&](Panels& panel, Range rows, Index tap, Index channel) {
    panel.copy(rows, weight + ((kTaps - 1 - tap) * g.channels) + channel, g.filter_size());
  };
  convolve(back, output_gradient, transformed_weight(back, copy_tap), nullptr, input_gradient);
}

void compute_weight_gradient(const Geometry& g, const float* output_gradient, const float* input,
                             float* weight_gradient) {
  const Index threads = threads_of(g);
  const std::span total(weight_gradient, g.filters * g.filter_size());
  sum_in_parallel(threads, total, [&](Index thread, float* sum) {
    sum_over_patches(g, Range{0, patches_of(g)}.part(thread, threads), output_gradient, input, sum);
  });
}

}  // namespace millrace::kernels::winograd
