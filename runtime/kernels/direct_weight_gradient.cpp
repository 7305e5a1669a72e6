// For each tap, the weight's gradient is a matrix product: a row for each filter, a column for each
// channel, and a term for each output pixel for which the tap meets the image.

#include <utility>
#include <vector>

#include "runtime/kernels/avx2.h"
#include "runtime/kernels/panels.h"
#include "runtime/kernels/parallel.h"
#include "runtime/kernels/passes.h"

namespace millrace::kernels::direct {
namespace {

/// A is the output's gradient, and B the input.
class WeightGradient {
 public:
  WeightGradient(const Geometry& g, const float* output_gradient, const float* input)
      : g_(g), output_gradient_(output_gradient), input_(input) {}

  void run(float* result) const {
    const Range lines{0, g_.images * g_.y.output()};
    const Range filters{0, g_.filters};
    const Index threads = threads_for(g_.cycles());
    if (threads == 1 || lines.size() < threads || g_.output_pixels() < threads * g_.filter_size()) {
      in_parallel(threads,
                  [&](Index thread) { sum(lines, filters.part(thread, threads, kLanes), result); });
      return;
    }
    // The weight is small beside the images, so each thread can have a sum of its own.
    sum_in_parallel(
        threads, std::span(result, g_.filters * g_.filter_size()),
        [&](Index thread, float* part) { sum(lines.part(thread, threads), filters, part); });
  }

 private:
  /// Lines are the output's, counted through all images.
  void sum(Range lines, Range filters, float* result) const {
    // Few enough to stay in the cache, and to keep the rounding of a running sum small.
    constexpr Index kBandPixels = 256;
    for_each_block(lines, kBandPixels / g_.x.output(), 1, [&](Range some_lines) {
      for_each_block({0, g_.x.output()}, kBandPixels, 1, [&](Range xs) {
        sum_band({some_lines, xs}, filters, some_lines.begin > lines.begin || xs.begin > 0, result);
      });
    });
  }

  struct Band {
    Range lines;
    Range xs;
  };

  void sum_band(Band band, Range filters, bool accumulate, float* result) const {
    // Without padding, the taps of a row have the same pixels, and their columns are adjacent.
    const Index taps_at_once = g_.x.padding == 0 ? g_.x.taps : 1;
    for (Index y = 0; y < g_.y.taps; ++y) {
      for (Index x = 0; x < g_.x.taps; x += taps_at_once) {
        const Runs runs = runs_of(y, x, band);
        const Product product{.b = input_,
                              .columns = taps_at_once * g_.channels,
                              .runs = runs,
                              .a_step = g_.filters,
                              .b_step = g_.x.stride * g_.channels,
                              .accumulate = accumulate};
        float* const tap = result + (((y * g_.x.taps) + x) * g_.channels);
        if (worth_copying()) {
          multiply_copies(product, filters, tap);
        } else {
          multiply_filters(product, output_gradient_ + filters.begin, filters, tap);
        }
      }
    }
  }

  [[nodiscard]] Runs runs_of(Index tap_y, Index tap_x, Band band) const {
    const Range ys = g_.y.outputs_of(tap_y);
    const Range met = g_.x.outputs_of(tap_x);
    const Range xs{std::max(met.begin, band.xs.begin), std::min(met.end, band.xs.end)};
    const Index height = g_.y.output();
    const Index width = g_.x.output();
    Runs runs;
    for (Index line = band.lines.begin; line < band.lines.end && xs.size() > 0; ++line) {
      if (ys.contains(line % height)) {
        const Index input_line = (line / height * g_.y.input) + g_.y.input_at(line % height, tap_y);
        append(runs,
               {.a = ((line * width) + xs.begin) * g_.filters,
                .b = ((input_line * g_.x.input) + g_.x.input_at(xs.begin, tap_x)) * g_.channels,
                .terms = xs.size()},
               g_.filters, g_.x.stride * g_.channels);
      }
    }
    return runs;
  }

  /// Pixels of many channels lie so far apart that they would evict each other from the cache.
  [[nodiscard]] bool worth_copying() const { return std::max(g_.channels, g_.filters) > 64; }

  void multiply_copies(const Product& in_place, Range filters, float* result) const {
    thread_local Panels a;
    thread_local Panels b;
    Index terms = 0;
    for (const Run& run : in_place.runs) {
      terms += run.terms;
    }
    const auto gather = [&](Panels& panels, const float* from, Index columns, Index Run::* start,
                            Index step) {
      panels.reshape(terms, columns);
      Index row = 0;
      for (const Run& run : in_place.runs) {
        panels.copy({row, row + run.terms}, from + run.*start, step);
        row += run.terms;
      }
    };
    const Run all{.a = 0, .b = 0, .terms = terms};
    const Index most_columns = kCachedFloats / std::max<Index>(terms, 1);
    for_each_block({0, in_place.columns}, most_columns, kPanelWidth, [&](Range columns) {
      gather(b, input_ + columns.begin, columns.size(), &Run::b, in_place.b_step);
      Product product = b.as_factor();
      product.runs = {&all, 1};
      product.a_step = kPanelWidth;
      product.accumulate = in_place.accumulate;
      for_each_block(filters, kPanelWidth, kPanelWidth, [&](Range some) {
        gather(a, output_gradient_ + some.begin, some.size(), &Run::a, in_place.a_step);
        multiply_filters(product, a.at(0, 0), some, result + columns.begin);
      });
    });
  }

  /// `a` is the row of the first of `filters`; the others are adjacent.
  void multiply_filters(const Product& product, const float* a, Range filters,
                        float* result) const {
    const Index size = g_.filter_size();
    multiply(product, {{a, result + (filters.begin * size)}, 1, size, filters.size()});
  }

  Geometry g_;
  const float* output_gradient_;
  const float* input_;
};

}  // namespace

void compute_weight_gradient(const Geometry& g, const float* output_gradient, const float* input,
                             float* weight_gradient) {
  if (g.channels % kPanelWidth == 0) {
    WeightGradient(g, output_gradient, input).run(weight_gradient);
    return;
  }
  // A copy with the padding of its lines written out lets a row of taps fill the vectors together,
  // and has room for the last vector to be read whole.
  Geometry padded = g;
  padded.x.input += 2 * std::exchange(padded.x.padding, 0);
  const Index lines = g.images * g.y.input;
  const Index length = g.x.input * g.channels;
  const Index margin = g.x.padding * g.channels;
  std::vector<float> copy((lines * (length + (2 * margin))) + kLanes);
  for (Index line = 0; line < lines; ++line) {
    std::copy_n(input + (line * length), length, &copy[(line * (length + (2 * margin))) + margin]);
  }
  WeightGradient(padded, output_gradient, copy.data()).run(weight_gradient);
}

}  // namespace millrace::kernels::direct
