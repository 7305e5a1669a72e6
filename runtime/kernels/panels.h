#pragma once

#include "runtime/kernels/microkernels.h"
#include "runtime/kernels/scratch.h"

namespace millrace::kernels {

/// A copy of part of a matrix, in the order in which a product reads its B: panel by panel, and row
/// by row in each.
class Panels {
 public:
  /// Forgets the contents, and keeps the memory.
  void reshape(Index rows, Index columns) {
    panel_step_ = skewed(rows * kPanelWidth);
    columns_ = columns;
    data_ = scratch_.reserve(panel_step_ * divide_up(columns, kPanelWidth));
  }

  /// Fills `rows` from a matrix whose rows begin `stride` apart.
  void copy(Range rows, const float* from, Index stride) {
    microkernels().copy_to_panels(from, stride, rows.size(), columns_, at(rows.begin, 0),
                                  panel_step_);
  }

  /// Fills `rows` from a matrix whose columns begin `stride` apart.
  void copy_transposed(Range rows, const float* from, Index stride) {
    for (Index column = 0; column < columns_; column += kPanelWidth) {
      const Index count = std::min(kPanelWidth, columns_ - column);
      if (count < kPanelWidth) {
        // Stale numbers could be subnormal, which is slow.
        std::fill_n(at(rows.begin, column), rows.size() * kPanelWidth, 0);
      }
      microkernels().transpose(from + (column * stride), stride, count, rows.size(),
                               at(rows.begin, column), kPanelWidth);
    }
  }

  [[nodiscard]] float* at(Index row, Index column) const {
    return data_ + (column / kPanelWidth * panel_step_) + (row * kPanelWidth) +
           (column % kPanelWidth);
  }
  /// A product with this as B.
  [[nodiscard]] Product as_factor() const {
    return {.b = data_, .columns = columns_, .panel_step = panel_step_};
  }

 private:
  Scratch<> scratch_;
  float* data_ = nullptr;
  Index panel_step_ = 0;
  Index columns_ = 0;
};

}  // namespace millrace::kernels
