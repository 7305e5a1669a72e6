// For each tap, the weight's gradient is a matrix product: a row for each filter, a column for each
// channel, and a term for each output pixel for which the tap meets the image.

#include "runtime/kernels/weight_gradient.h"

#include <utility>
#include <vector>

#include "runtime/kernels/matrix_product.h"
#include "runtime/kernels/microkernels.h"
#include "runtime/kernels/parallel.h"

namespace millrace::kernels {
namespace {

/// Some pixels of the output. Lines are counted through all images.
struct Band {
  Range lines;
  Range xs;
};

class WeightGradient {
 public:
  WeightGradient(const Geometry& g, const float* output_gradient, const float* input)
      : g_(g), output_gradient_(output_gradient), input_(input) {}

  /// For pixels of few channels, which can be read where they lie.
  void sum_in_place(const Output& result) const {
    // Without padding, the taps of a row have the same pixels, and their columns are adjacent.
    const Index taps_at_once = g_.x.padding == 0 ? g_.x.taps : 1;
    sum_over_bands(result, [&](Band band, const Output& sums) {
      for (Index y = 0; y < g_.y.taps; ++y) {
        for (Index x = 0; x < g_.x.taps; x += taps_at_once) {
          microkernels().multiply({.b = input_,
                                   .columns = taps_at_once * g_.channels,
                                   .runs = runs_of(y, x, band),
                                   .a_step = g_.filters,
                                   .b_step = input_step(),
                                   .accumulate = sums.accumulate},
                                  {.count = g_.filters,
                                   .first = {output_gradient_, tap_in(sums.data, y, x)},
                                   .a_spacing = 1,
                                   .c_spacing = g_.filter_size()});
        }
      }
    });
  }

  /// For a network's first layer, whose filters fill the vectors better than its channels do. It
  /// takes no padding.
  void sum_transposed(const Output& result) const {
    thread_local Scratch<> scratch;
    const Index size = g_.filter_size();
    float* const transposed = scratch.reserve(size * g_.filters);
    if (result.accumulate) {
      microkernels().transpose(result.data, size, g_.filters, size, transposed, g_.filters);
    }
    sum_over_bands({transposed, result.accumulate}, [&](Band band, const Output& sums) {
      thread_local std::vector<Row> rows;
      rows.clear();
      const Index length = g_.x.taps * g_.channels;
      for (Index y = 0; y < g_.y.taps; ++y) {
        for (Index i = 0; i < length; ++i) {
          rows.push_back({input_ + (y * g_.x.input * g_.channels) + i,
                          sums.data + (std::ssize(rows) * g_.filters)});
        }
      }
      const std::span<Run> runs = runs_of(0, 0, band);
      for (Run& run : runs) {
        std::swap(run.a, run.b);
      }
      microkernels().multiply({.b = output_gradient_,
                               .columns = g_.filters,
                               .runs = runs,
                               .a_step = input_step(),
                               .b_step = g_.filters,
                               .accumulate = sums.accumulate},
                              {.count = size, .list = rows.data()});
    });
    microkernels().transpose(transposed, g_.filters, size, g_.filters, result.data, size);
  }

  /// Pixels of many channels lie so far apart that they would evict each other from the cache.
  void sum_copies(const Output& result) const {
    thread_local Scratch<> for_gradient;
    thread_local Scratch<> for_input;
    const Index a_step = skewed(g_.filters);
    const Index b_step = skewed(g_.channels);
    const Range lines{0, g_.images * g_.y.output()};
    for (Index y = 0; y < g_.y.taps; ++y) {
      for (Index x = 0; x < g_.x.taps; ++x) {
        Output tap{tap_in(result.data, y, x), result.accumulate};
        for_each_band(lines, [&](Band band) {
          float* const a = for_gradient.reserve(kBandPixels * a_step);
          float* const b = for_input.reserve(kBandPixels * b_step);
          Index terms = 0;
          for (const Run& run : runs_of(y, x, band)) {
            copy_rows(output_gradient_ + run.a, g_.filters, run.terms, g_.filters,
                      a + (terms * a_step), a_step);
            copy_rows(input_ + run.b, input_step(), run.terms, g_.channels, b + (terms * b_step),
                      b_step);
            terms += run.terms;
          }
          if (terms > 0) {
            multiply_matrices({g_.filters, terms, g_.channels}, {a, 1, a_step}, {b, b_step, 1}, tap,
                              g_.filter_size());
            tap.accumulate = true;
          }
        });
        for (Index filter = 0; !tap.accumulate && filter < g_.filters; ++filter) {
          std::fill_n(tap.data + (filter * g_.filter_size()), g_.channels, 0);
        }
      }
    }
  }

 private:
  /// Few enough to stay in the cache, and to keep the rounding of a running sum small.
  static constexpr Index kBandPixels = 256;

  static void copy_rows(const float* from, Index stride, Index rows, Index columns, float* to,
                        Index to_stride) {
    const Operand source{from, stride, false};
    microkernels().map({}, rows, columns, source, source, to, to_stride);
  }

  template <class Visit>
  void for_each_band(Range lines, const Visit& visit) const {
    for_each_block(lines, kBandPixels / g_.x.output(), 1, [&](Range some) {
      for_each_block({0, g_.x.output()}, kBandPixels, 1, [&](Range xs) { visit(Band{some, xs}); });
    });
  }

  /// The weight is small beside the images, so each thread can have sums of its own.
  template <class Work>
  void sum_over_bands(const Output& result, const Work& work) const {
    const Range lines{0, g_.images * g_.y.output()};
    const Index threads = std::min(threads_for(g_.cycles()), lines.size());
    const std::span total(result.data, g_.filters * g_.filter_size());
    sum_in_parallel(threads, total, [&](Index thread, float* part) {
      Output sums{part, thread == 0 && result.accumulate};
      for_each_band(lines.part(thread, threads), [&](Band band) {
        work(band, sums);
        sums.accumulate = true;
      });
    });
  }

  /// A is the output's gradient, and B the input.
  [[nodiscard]] std::span<Run> runs_of(Index tap_y, Index tap_x, Band band) const {
    thread_local std::vector<Run> runs;
    runs.clear();
    const Range ys = g_.y.outputs_of(tap_y);
    const Range met = g_.x.outputs_of(tap_x);
    const Range xs{std::max(met.begin, band.xs.begin), std::min(met.end, band.xs.end)};
    const Index height = g_.y.output();
    const Index width = g_.x.output();
    for (Index line = band.lines.begin; line < band.lines.end && xs.size() > 0; ++line) {
      if (ys.contains(line % height)) {
        const Index input_line = (line / height * g_.y.input) + g_.y.input_at(line % height, tap_y);
        append(runs,
               {.a = ((line * width) + xs.begin) * g_.filters,
                .b = ((input_line * g_.x.input) + g_.x.input_at(xs.begin, tap_x)) * g_.channels,
                .terms = xs.size()},
               g_.filters, input_step());
      }
    }
    return runs;
  }

  [[nodiscard]] Index input_step() const { return g_.x.stride * g_.channels; }
  [[nodiscard]] float* tap_in(float* weight, Index y, Index x) const {
    return weight + (((y * g_.x.taps) + x) * g_.channels);
  }

  Geometry g_;
  const float* output_gradient_;
  const float* input_;
};

/// Works on a copy of some images, with their padding written out. That lets a row of taps fill the
/// vectors together, and has room for the last vector to be read whole.
void sum_over_padded_copy(Geometry g, const float* output_gradient, const float* input,
                          const Output& result) {
  thread_local Scratch<> scratch;
  const Index length = g.x.input * g.channels;
  const Index margin = g.x.padding * g.channels;
  const Index height = g.y.input + (2 * g.y.padding);
  float* const copy = scratch.zeros(g.images * height * (length + (2 * margin)));
  for (Index line = 0; line < g.images * g.y.input; ++line) {
    const Index padded = (line / g.y.input * height) + g.y.padding + (line % g.y.input);
    std::copy_n(input + (line * length), length,
                copy + (padded * (length + (2 * margin))) + margin);
  }
  for (Axis* axis : {&g.y, &g.x}) {
    axis->input += 2 * std::exchange(axis->padding, 0);
  }
  const WeightGradient gradient(g, output_gradient, copy);
  g.filters % kPanelWidth == 0 ? gradient.sum_transposed(result) : gradient.sum_in_place(result);
}

}  // namespace

void sum_weight_gradient(const Geometry& g, const float* output_gradient, const float* input,
                         const Output& result) {
  const Index image = g.y.input * g.x.input * g.channels;
  const Index padded =
      (g.y.input + (2 * g.y.padding)) * (g.x.input + (2 * g.x.padding)) * g.channels;
  const bool is_wide = g.channels >= kPanelWidth && std::max(g.channels, g.filters) > 64;
  if (is_wide || padded > std::max(2 * image, kCachedFloats)) {
    WeightGradient(g, output_gradient, input).sum_copies(result);
  } else if (g.channels % kPanelWidth == 0) {
    WeightGradient(g, output_gradient, input).sum_in_place(result);
  } else {
    const Index gradient = g.y.output() * g.x.output() * g.filters;
    const Index most = kCachedFloats * threads_for(g.cycles()) / padded;
    for_each_block({0, g.images}, most, 1, [&](Range images) {
      Geometry some = g;
      some.images = images.size();
      sum_over_padded_copy(some, output_gradient + (images.begin * gradient),
                           input + (images.begin * image),
                           {result.data, result.accumulate || images.begin > 0});
    });
  }
}

}  // namespace millrace::kernels
