#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>

#include <optional>

#include "runtime/kernels/microkernels.h"

namespace millrace::kernels {

/// Applies a formula to each element of two strided operands. One that has only one operand takes
/// it twice.
class Elementwise {
 public:
  /// The strides are in floats, and 0 where an operand is broadcast. Gives nothing if the layouts
  /// differ so that no vector can be read whole, unless the formula is a copy.
  static std::optional<Elementwise> plan(const Formula& formula, c10::IntArrayRef sizes,
                                         c10::IntArrayRef a, c10::IntArrayRef b,
                                         c10::IntArrayRef result);

  void operator()(const float* a, const float* b, float* result) const;

 private:
  struct Dimension {
    Index size = 1;
    Index a = 0;
    Index b = 0;
    Index result = 0;
  };

  void apply(Dimension rows, Dimension columns, const float* a, const float* b,
             float* result) const;

  Formula formula_;
  /// The innermost first, and at least two.
  c10::SmallVector<Dimension, 5> dimensions_;
  Index count_ = 1;
};

}  // namespace millrace::kernels
