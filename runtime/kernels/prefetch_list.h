#pragma once

#include <bit>
#include <vector>

#include "runtime/kernels/microkernels.h"
#include "runtime/kernels/scratch.h"

namespace millrace::kernels {

/// Collects the lines of a Prefetch.
class PrefetchList {
 public:
  void clear() { count_ = 0; }

  /// Adds that many rows of `length` floats.
  void add(const float* first, Index length, Index rows = 1, Index stride = 0) {
    lines_.resize(std::max(std::ssize(lines_), count_ + (rows * divide_up(length, kLineFloats))));
    const float** line = lines_.data() + count_;
    for (Index row = 0; row < rows; ++row) {
      for (Index at = 0; at < length; at += kLineFloats) {
        *line++ = first + (row * stride) + at;
      }
    }
    count_ = line - lines_.data();
  }

  /// For `multiply_many`: one that has got through the list after that many products.
  Prefetch* spread_over_products(Index products) {
    prefetch_ = {.lines = std::span(lines_).first(count_), .at_once = divide_up(count_, products)};
    return &prefetch_;
  }

  /// For `multiply`: one that has got through it after that many multiplications.
  Prefetch* spread_over_multiplications(Index count) {
    const Index terms = count / (microkernels().tile_size * std::max<Index>(count_, 1));
    prefetch_ = {.lines = std::span(lines_).first(count_),
                 .log_of_terms =
                     static_cast<int>(std::bit_width(std::clamp<std::uint64_t>(terms, 2, 32))) - 1};
    return &prefetch_;
  }

 private:
  std::vector<const float*> lines_;
  Index count_ = 0;
  Prefetch prefetch_;
};

}  // namespace millrace::kernels
