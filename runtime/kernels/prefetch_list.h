#pragma once

#include <utility>
#include <vector>

#include "runtime/kernels/microkernels.h"

namespace millrace::kernels {

/// Collects the pieces of a Prefetch.
class PrefetchList {
 public:
  void clear() {
    pieces_.clear();
    lines_ = 0;
  }

  /// Adds that many rows of `length` floats.
  void add(const float* first, Index length, Index rows = 1, Index stride = 0) {
    if (stride == length) {
      length *= std::exchange(rows, 1);
    }
    for (Index row = 0; row < rows; ++row) {
      pieces_.emplace_back(first + (row * stride), length);
    }
    lines_ += rows * divide_up(length, kPanelWidth);
  }

  /// One that has got through the list after that many fetches.
  Prefetch* spread_over(Index fetches) {
    prefetch_ = {pieces_, divide_up(lines_, std::max<Index>(fetches, 1))};
    return &prefetch_;
  }

  /// The same for products with that many multiplications.
  Prefetch* spread_over_product(Index multiplications) {
    return spread_over(multiplications / (microkernels().tile_size * Prefetch::kTerms));
  }

 private:
  std::vector<std::span<const float>> pieces_;
  Index lines_ = 0;
  Prefetch prefetch_;
};

}  // namespace millrace::kernels
