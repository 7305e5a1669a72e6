// A convolution's output and its input's gradient are both stencils: each pixel of a target image
// is a sum, over taps, of a pixel of a source image times a matrix of weights. Pixels that have the
// same taps share a matrix product, so no time goes on padding or on the gaps of a stride.

#include <c10/util/SmallVector.h>

#include <vector>

#include "runtime/kernels/panels.h"
#include "runtime/kernels/parallel.h"
#include "runtime/kernels/passes.h"

namespace millrace::kernels::direct {
namespace {

enum class Direction { forward, backward };

struct Tap {
  Index index;   ///< Among the live taps.
  Index offset;  ///< Of its source, from that of the first tap.
  bool operator==(const Tap&) const = default;
};

/// The targets along one axis that have the same taps.
struct Stripe {
  struct Position {
    Index target;
    Index source;  ///< Of the first tap.
  };
  c10::SmallVector<Tap, 8> taps;
  c10::SmallVector<Position, 32> positions;
};

/// An axis as a stencil sees it.
struct StencilAxis {
  StencilAxis(const Axis& axis, Direction direction) : live(axis.live_taps()) {
    const bool forward = direction == Direction::forward;
    sources = forward ? axis.input : axis.output();
    targets = forward ? axis.output() : axis.input;
    for (Index target = 0; target < targets; ++target) {
      decltype(Stripe::taps) taps;
      Index first = 0;
      for (Index tap = live.begin; tap < live.end; ++tap) {
        const Index source =
            forward ? axis.input_at(target, tap) : (target + axis.padding - tap) / axis.stride;
        if (Range{0, sources}.contains(source) &&
            (forward || axis.input_at(source, tap) == target)) {
          first = taps.empty() ? source : first;
          taps.push_back({tap - live.begin, source - first});
        }
      }
      auto* stripe = std::ranges::find(stripes, taps, &Stripe::taps);
      if (stripe == stripes.end()) {
        stripe = &stripes.emplace_back(Stripe{.taps = taps});
      }
      stripe->positions.push_back({target, first});
    }
  }

  Range live;
  Index sources;
  Index targets;
  c10::SmallVector<Stripe, 4> stripes;
};

/// Weights that are copied together, and then applied to a band of lines.
struct Block {
  Range source_channels;
  Range target_channels;
};

class Stencil {
 public:
  Stencil(const Geometry& g, Direction direction, const float* source, const float* weight,
          const float* bias, float* target)
      : g_(g),
        forward_(direction == Direction::forward),
        y_(g.y, direction),
        x_(g.x, direction),
        source_channels_(forward_ ? g.channels : g.filters),
        target_channels_(forward_ ? g.filters : g.channels),
        source_(source),
        weight_(weight),
        bias_(bias),
        target_(target) {}

  void run() const {
    const Range lines{0, g_.images * y_.targets};
    const Range channels{0, target_channels_};
    // Each thread reads all of the weights or all of the source, whichever is less.
    const bool share_channels = lines.size() * x_.targets < channels.size();
    const Index threads = threads_for(g_.cycles());
    in_parallel(threads, [&](Index thread) {
      if (share_channels) {
        compute(lines, channels.part(thread, threads, kPanelWidth));
      } else {
        compute(lines.part(thread, threads), channels);
      }
    });
  }

 private:
  /// Lines are counted through all images.
  void compute(Range lines, Range target_channels) const {
    // Enough pixels to pay for copying the weights, and a stretch of a filter long enough for the
    // processor to fetch ahead.
    constexpr Index kBandPixels = 2048;
    constexpr Index kBlockChannels = 512;
    const Range filters = forward_ ? target_channels : Range{0, g_.filters};
    const Range channels = forward_ ? Range{0, g_.channels} : target_channels;
    const Index per_filter = live_taps() * std::min(channels.size(), kBlockChannels);
    const Index block_filters = kCachedFloats / std::max<Index>(per_filter, 1);
    for_each_block(lines, kBandPixels / x_.targets, 1, [&](Range band) {
      for_each_block(filters, block_filters, kPanelWidth, [&](Range some_filters) {
        for_each_block(channels, kBlockChannels, kPanelWidth, [&](Range some_channels) {
          apply(forward_ ? Block{some_channels, some_filters} : Block{some_filters, some_channels},
                band);
        });
      });
    });
  }

  void apply(const Block& block, Range band) const {
    Product product = copy_weights(block).as_factor();
    product.accumulate = block.source_channels.begin > 0;
    product.bias = bias_ != nullptr ? bias_ + block.target_channels.begin : nullptr;
    for (const Stripe& rows : y_.stripes) {
      for (const Stripe& columns : x_.stripes) {
        const Runs runs = runs_of(rows, columns, block.source_channels.size());
        product.runs = runs;
        if (!runs.empty() || !product.accumulate) {
          multiply(product, pixels_of(rows, columns, block, band));
        }
      }
    }
  }

  /// A row for each live tap and source channel, and a column for each target channel.
  [[nodiscard]] const Panels& copy_weights(const Block& block) const {
    thread_local Panels panels;
    const Index depth = block.source_channels.size();
    const Index stride = g_.filter_size();
    panels.reshape(live_taps() * depth, block.target_channels.size());
    Range rows{0, depth};
    for (Index y = y_.live.begin; y < y_.live.end; ++y) {
      for (Index x = x_.live.begin; x < x_.live.end; ++x, rows = {rows.end, rows.end + depth}) {
        const float* tap = weight_ + (((y * g_.x.taps) + x) * g_.channels);
        const Index from = block.source_channels.begin;
        const Index to = block.target_channels.begin;
        if (forward_) {
          panels.copy_transposed(rows, tap + (to * stride) + from, stride);
        } else {
          panels.copy(rows, tap + (from * stride) + to, stride);
        }
      }
    }
    return panels;
  }

  [[nodiscard]] Runs runs_of(const Stripe& rows, const Stripe& columns, Index depth) const {
    Runs runs;
    for (const Tap& y : rows.taps) {
      for (const Tap& x : columns.taps) {
        append(runs,
               {.a = ((y.offset * x_.sources) + x.offset) * source_channels_,
                .b = ((y.index * x_.live.size()) + x.index) * depth * kPanelWidth,
                .terms = depth},
               1, kPanelWidth);
      }
    }
    return runs;
  }

  /// The band's pixels in which two stripes cross.
  [[nodiscard]] std::span<const Row> pixels_of(const Stripe& rows, const Stripe& columns,
                                               const Block& block, Range band) const {
    thread_local std::vector<Row> room;
    room.resize(std::max(std::ssize(room), band.size() * x_.targets));
    Row* pixel = room.data();
    const float* const source = source_ + block.source_channels.begin;
    float* const target = target_ + block.target_channels.begin;
    for (Index image = band.begin / y_.targets; image * y_.targets < band.end; ++image) {
      for (const Stripe::Position& y : rows.positions) {
        const Index source_line = (image * y_.sources) + y.source;
        const Index target_line = (image * y_.targets) + y.target;
        if (!band.contains(target_line)) {
          continue;
        }
        for (const Stripe::Position& x : columns.positions) {
          *pixel++ = {source + (((source_line * x_.sources) + x.source) * source_channels_),
                      target + (((target_line * x_.targets) + x.target) * target_channels_)};
        }
      }
    }
    return {room.data(), pixel};
  }

  [[nodiscard]] Index live_taps() const { return y_.live.size() * x_.live.size(); }

  Geometry g_;
  bool forward_;
  StencilAxis y_;
  StencilAxis x_;
  Index source_channels_;
  Index target_channels_;
  const float* source_;
  const float* weight_;
  const float* bias_;
  float* target_;
};

}  // namespace

void compute_output(const Geometry& g, const float* input, const float* weight, const float* bias,
                    float* output) {
  Stencil(g, Direction::forward, input, weight, bias, output).run();
}

void compute_input_gradient(const Geometry& g, const float* output_gradient, const float* weight,
                            float* input_gradient) {
  Stencil(g, Direction::backward, output_gradient, weight, nullptr, input_gradient).run();
}

}  // namespace millrace::kernels::direct
