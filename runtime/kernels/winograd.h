#pragma once

#include <optional>

#include "runtime/kernels/microkernels.h"

namespace millrace::kernels {

/// A 3 x 3 convolution of stride 1 by Winograd's algorithm. For a patch and a pair of channels it
/// needs 16 multiplications in place of 36, or with larger patches 36 in place of 144. Between the
/// transforms, each point is a matrix product of its own.
class WinogradConvolution {
 public:
  /// Nothing unless the algorithm applies, and is expected to be faster than the direct one.
  static std::optional<WinogradConvolution> if_faster(const Geometry& g, Pass pass,
                                                      bool allows_large_patches);

  /// The operands are those of its Pass.
  void run(const float* first, const float* second, const Output& output) const;

 private:
  WinogradConvolution(const Geometry& g, Pass pass, const Winograd& transforms);

  /// An estimate for one core.
  [[nodiscard]] Index cycles() const;
  [[nodiscard]] Index patches_at_once() const;

  /// False if a result is not finite.
  [[nodiscard]] bool convolve(const float* input, const float* weight, const Output& output) const;
  /// A row for each point and channel, and a column for each of those filters.
  [[nodiscard]] Product transform_weight(const float* weight, Range filters) const;
  void sum_over_patches(Range patches, const float* output_gradient, const float* input,
                        const Output& result) const;
  /// Roughly the lines of both images that the patches after these will touch.
  [[nodiscard]] Prefetch* prefetch_after(Range patches, const float* input,
                                         const float* output) const;

  /// The input's gradient is a convolution too, with the taps in reverse and with channels and
  /// filters exchanged. This is then the geometry of that one.
  Geometry g_;
  Geometry given_;
  Pass pass_;
  const Winograd* transforms_;
  Index points_;
  Index patches_;
};

}  // namespace millrace::kernels
