#include "runtime/kernels/winograd.h"

#include <atomic>

#include "runtime/kernels/panels.h"
#include "runtime/kernels/parallel.h"
#include "runtime/kernels/prefetch_list.h"
#include "runtime/kernels/stencil.h"

namespace millrace::kernels {
namespace {

constexpr Index kTaps = 9;

thread_local Scratch<> for_inputs;
thread_local Scratch<> for_outputs;
/// The transformed weight, or the sums of its gradient.
thread_local Panels for_weight;

Winograd::Points points_in(Scratch<>& scratch, Index points, Index rows, Index columns) {
  const Index step = skewed(rows * columns);
  return {scratch.reserve(points * step), step};
}

/// How far apart the rows of two taps or points begin. The spare row does what `skewed` does.
Index rows_each(const Geometry& g) { return g.channels + 1; }

Geometry reversed(const Geometry& g) {
  const auto back = [](const Axis& axis) { return Axis{axis.output(), 3, 1, 2 - axis.padding}; };
  return {g.images, g.filters, g.channels, back(g.y), back(g.x)};
}

/// The direct algorithm skips the padding.
Index direct_cycles(const Geometry& g) {
  const auto terms = [](const Axis& axis) {
    return axis.outputs_of(0).size() + axis.outputs_of(1).size() + axis.outputs_of(2).size();
  };
  return ((g.images * terms(g.y) * terms(g.x)) + (4 * kTaps)) * g.channels * g.filters / 16;
}

}  // namespace

WinogradConvolution::WinogradConvolution(const Geometry& g, Pass pass, const Winograd& transforms)
    : g_(pass == Pass::input_gradient ? reversed(g) : g),
      given_(g),
      pass_(pass),
      transforms_(&transforms),
      points_((transforms.side + 2) * (transforms.side + 2)),
      patches_(g.images * divide_up(g_.y.output(), transforms.side) *
               divide_up(g_.x.output(), transforms.side)) {}

std::optional<WinogradConvolution> WinogradConvolution::if_faster(const Geometry& g, Pass pass,
                                                                  bool allows_large_patches) {
  const auto fits = [](const Axis& axis) {
    return axis.taps == 3 && axis.stride == 1 && axis.padding <= 2;
  };
  if (!fits(g.y) || !fits(g.x) || g.is_depthwise || g.channels % kPanelWidth != 0 ||
      g.filters % kPanelWidth != 0 || std::max(g.channels, g.filters) > Winograd::kMostChannels) {
    return std::nullopt;
  }
  // Each thread keeps the memory of the largest transformed weight.
  constexpr Index kMostWeightPoints = 1 << 20;
  std::optional<WinogradConvolution> fastest;
  Index least = direct_cycles(g);
  for (const Winograd& transforms :
       std::span(microkernels().winograd).first(allows_large_patches ? 2 : 1)) {
    const WinogradConvolution candidate(g, pass, transforms);
    if (candidate.points_ * g.channels * g.filters <= kMostWeightPoints &&
        candidate.cycles() < least) {
      least = candidate.cycles();
      fastest = candidate;
    }
  }
  return fastest;
}

Index WinogradConvolution::cycles() const {
  // Measured with AVX2, for each point.
  const Index pairs = g_.channels * g_.filters;
  const Index products = patches_ * pairs / 15;
  const Index images = patches_ * (g_.channels + g_.filters) * 3 / 8;
  // One thread transforms the weight while the others wait.
  const Index weight = pairs * threads_for(g_.cycles() / 2) / 2;
  const bool is_cached = points_ * pairs <= 2 * kCachedFloats;
  const Index rereading = is_cached ? 0 : divide_up(patches_, patches_at_once()) * pairs / 4;
  return points_ * (products + images + weight + rereading);
}

Index WinogradConvolution::patches_at_once() const {
  // So few that their points stay in the cache from one step to the next, but enough to pay for
  // reading the weight.
  const Index cached = kCachedFloats / (points_ * (g_.channels + g_.filters));
  return std::max(cached / kWholeTiles, Index{std::min(g_.channels, g_.filters) > 32 ? 2 : 1}) *
         kWholeTiles;
}

void WinogradConvolution::run(const float* first, const float* second, const Output& output) const {
  if (pass_ != Pass::weight_gradient) {
    // An infinity or a NaN spoils its whole patches, and so more pixels than it should.
    if (!convolve(first, second, output)) {
      Stencil(given_, pass_).apply(first, second, output);
    }
    return;
  }
  const Index threads = std::min(threads_for(g_.cycles() / 2), patches_);
  const std::span total(output.data, g_.filters * g_.filter_size());
  sum_in_parallel(threads, total, [&](Index thread, float* sums) {
    sum_over_patches(Range{0, patches_}.part(thread, threads), first, second,
                     {sums, thread == 0 && output.accumulate});
  });
}

Product WinogradConvolution::transform_weight(const float* weight, Range filters) const {
  thread_local Panels taps;
  taps.reshape(kTaps * rows_each(g_), kPanelWidth);
  for_weight.reshape(points_ * rows_each(g_), filters.size());
  const Index step = rows_each(g_) * kPanelWidth;
  for (Index filter = filters.begin; filter < filters.end; filter += kPanelWidth) {
    for (Index tap = 0; tap < kTaps; ++tap) {
      const Range rows{tap * rows_each(g_), (tap * rows_each(g_)) + g_.channels};
      if (pass_ == Pass::output) {
        taps.copy_transposed(rows, weight + (filter * g_.filter_size()) + (tap * g_.channels),
                             g_.filter_size());
      } else {
        taps.copy(rows, weight + ((kTaps - 1 - tap) * g_.filters) + filter, kTaps * g_.filters);
      }
    }
    transforms_->transform_weight(taps.at(0, 0), step, g_.channels * kPanelWidth,
                                  {for_weight.at(0, filter - filters.begin), step});
  }
  return for_weight.as_factor();
}

bool WinogradConvolution::convolve(const float* input, const float* weight,
                                   const Output& output) const {
  const Index threads = threads_for(g_.cycles() / 2);
  // If it is used only once, the weight is transformed a part at a time, and stays in the cache.
  const bool is_used_once = threads == 1 && patches_ <= patches_at_once();
  const Product whole = is_used_once ? Product() : transform_weight(weight, {0, g_.filters});
  const Run run{.a = 0, .b = 0, .terms = g_.channels};
  std::atomic<bool> is_finite = true;
  const auto convolve_patches = [&](Range patches) {
    const Winograd::Points inputs = points_in(for_inputs, points_, patches.size(), g_.channels);
    const Winograd::Points outputs = points_in(for_outputs, points_, patches.size(), g_.filters);
    transforms_->transform_input(g_, patches, input, inputs);
    const Index most = is_used_once ? 2 * microkernels().lanes : g_.filters;
    for_each_block({0, g_.filters}, most, kPanelWidth, [&](Range filters) {
      Product product = is_used_once ? transform_weight(weight, filters) : whole;
      product.runs = {&run, 1};
      product.prefetch = prefetch_after(patches, input, output.data);
      const Rows rows{.count = patches.size(),
                      .first = {inputs.data, outputs.data + filters.begin},
                      .a_spacing = g_.channels,
                      .c_spacing = g_.filters};
      microkernels().multiply_many(product, rows, points_,
                                   {inputs.step, rows_each(g_) * kPanelWidth, outputs.step});
    });
    if (!transforms_->restore_output(g_, patches, outputs, output.epilogue, output.data)) {
      is_finite = false;
    }
  };
  in_parallel(threads, [&](Index thread) {
    const Range own = Range{0, patches_}.part(thread, threads);
    for_each_block(own, patches_at_once(), is_used_once ? 1 : kWholeTiles, convolve_patches);
  });
  return is_finite;
}

void WinogradConvolution::sum_over_patches(Range patches, const float* output_gradient,
                                           const float* input, const Output& result) const {
  const Index step = skewed(g_.filters * g_.channels);
  for_weight.reshape(points_ * step / kPanelWidth, kPanelWidth);
  const Winograd::Points sums{for_weight.at(0, 0), step};
  for_each_block(patches, std::max(patches_at_once(), 2 * kWholeTiles), 1, [&](Range some) {
    const Winograd::Points inputs = points_in(for_inputs, points_, some.size(), g_.channels);
    const Winograd::Points gradients = points_in(for_outputs, points_, some.size(), g_.filters);
    transforms_->transform_input(g_, some, input, inputs);
    transforms_->transform_gradient(g_, some, output_gradient, gradients);
    const Run run{.a = 0, .b = 0, .terms = some.size()};
    const Product product{.b = inputs.data,
                          .columns = g_.channels,
                          .runs = {&run, 1},
                          .a_step = g_.filters,
                          .b_step = g_.channels,
                          .accumulate = some.begin > patches.begin,
                          .prefetch = prefetch_after(some, input, output_gradient)};
    const Rows rows{.count = g_.filters,
                    .first = {gradients.data, sums.data},
                    .a_spacing = 1,
                    .c_spacing = g_.channels};
    microkernels().multiply_many(product, rows, points_, {gradients.step, inputs.step, sums.step});
  });
  for (Index filter = 0; filter < g_.filters; ++filter) {
    transforms_->restore_weight({sums.data + (filter * g_.channels), sums.step}, g_.channels,
                                result.accumulate, result.data + (filter * g_.filter_size()));
  }
}

Prefetch* WinogradConvolution::prefetch_after(Range patches, const float* input,
                                              const float* output) const {
  thread_local PrefetchList upcoming;
  upcoming.clear();
  const Index across = divide_up(g_.x.output(), transforms_->side);
  const auto add = [&](const float* images, Index pixels, Index channels) {
    // The end of what the patches before this one touch, were they to go through memory in order.
    const auto reach = [&](Index patch) {
      return std::min((patch + across) * pixels / patches_, pixels) * channels;
    };
    const Index begin = reach(patches.end);
    upcoming.add(images + begin, reach(patches.end + patches.size()) - begin);
  };
  add(input, g_.images * g_.y.input * g_.x.input, g_.channels);
  add(output, g_.output_pixels(), g_.filters);
  return upcoming.spread_over_products(points_);
}

}  // namespace millrace::kernels
