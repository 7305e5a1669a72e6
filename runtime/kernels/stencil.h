#pragma once

#include <c10/util/SmallVector.h>

#include <vector>

#include "runtime/kernels/geometry.h"
#include "runtime/kernels/product.h"

namespace millrace::kernels {

/// A convolution's output and its input's gradient are both stencils: each pixel of a target image
/// is a sum, over taps, of a pixel of a source image times a matrix of weights. Pixels that have
/// the same taps share a matrix product, so no time goes on padding or on the gaps of a stride.
class Stencil {
 public:
  /// For the weight's gradient, which it takes only of a depthwise convolution, the source is the
  /// input.
  Stencil(const Geometry& g, Pass pass);

  void apply(const float* source, const float* weight, const Output& target) const;
  void sum_weight_gradient(const float* output_gradient, const float* input,
                           const Output& result) const;

 private:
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

  struct StripedAxis {
    StripedAxis(const Axis& axis, bool forward);

    /// The live taps go in the order of their sources, so that neighbours make one run.
    [[nodiscard]] Index tap_at(Index index) const {
      return is_reversed ? live.end - 1 - index : live.begin + index;
    }

    Range live;
    bool is_reversed;
    Index sources;
    Index targets;
    /// The taps of all targets together.
    Index terms = 0;
    c10::SmallVector<Stripe, 4> stripes;
  };

  /// Weights that are copied together, and then applied to a band of lines. Lines are counted
  /// through all images.
  struct Block {
    Range lines;
    Range source_channels;
    Range target_channels;
  };

  struct Operands {
    const float* source;
    const float* weight;
    Output target;
  };

  void apply_share(const Operands& operands, Range lines, Range target_channels) const;
  void apply_block(const Operands& operands, const Block& block, const Block* next) const;
  void apply_depthwise(const Operands& operands, Range lines) const;

  /// Calls `visit` with the number of each live tap, and the block's first weight for that tap.
  template <class Visit>
  void for_each_live_tap(const float* weight, const Block& block, const Visit& visit) const;
  /// Calls `visit` with the runs and the rows of each kind of pixel in the block.
  template <class Visit>
  void for_each_crossing(const float* source, float* target, const Block& block,
                         const Visit& visit) const;
  [[nodiscard]] std::span<const Run> runs_of(const Stripe& rows, const Stripe& columns,
                                             Index depth) const;

  [[nodiscard]] Index live_taps() const { return y_.live.size() * x_.live.size(); }

  Geometry g_;
  bool forward_;
  StripedAxis y_;
  StripedAxis x_;
  Index source_channels_;
  Index target_channels_;
};

}  // namespace millrace::kernels
