#pragma once

#include <utility>

#include "runtime/kernels/microkernels.h"
#include "runtime/kernels/simd/vector.h"

namespace millrace::kernels::MILLRACE_TARGET {

inline void copy_to_panels(const float* from, Index stride, Index rows, Index columns, float* to,
                           Index panel_step) {
  const Index whole = columns / kPanelWidth * kPanelWidth;
  for (Index row = 0; row < rows; ++row, from += stride, to += kPanelWidth) {
    float* line = to;
    for (Index column = 0; column < whole; column += kPanelWidth, line += panel_step) {
      MILLRACE_UNROLL
      for (Index lane = 0; lane < kPanelWidth; lane += kLanes) {
        store(line + lane, load(from + column + lane));
      }
    }
    for (Index lane = 0; whole < columns && lane < kPanelWidth; lane += kLanes) {
      const Index left = std::min(columns - whole - lane, kLanes);
      store(line + lane, left > 0 ? load(from + whole + lane, Part{left}) : Vector{});
    }
  }
}

// A transposition works on groups of four lanes, within which every processor shuffles quickly.
using Quad [[gnu::vector_size(4 * sizeof(float)), gnu::aligned(sizeof(float))]] = float;

/// Joins four numbers from each of `Count` rows, which are four rows apart.
template <int Count>
MILLRACE_INLINE auto load_quads(const float* from, Index stride) {
  if constexpr (Count == 1) {
    return *reinterpret_cast<const Quad*>(from);
  } else {
    const auto low = load_quads<Count / 2>(from, stride);
    const auto high = load_quads<Count / 2>(from + (2 * Count * stride), stride);
    return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
      return __builtin_shufflevector(low, high, Lane...);
    }(std::make_integer_sequence<int, 4 * Count>());
  }
}

/// In each group of four lanes, picks four of the eight that `a` and `b` have there.
template <int... Picks>
MILLRACE_INLINE Vector shuffle_quads(Vector a, Vector b) {
  constexpr auto kSource = [](int lane) {
    const int pick = std::array{Picks...}[lane % 4];
    return (lane / 4 * 4) + (pick % 4) + (pick / 4 * static_cast<int>(kLanes));
  };
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
    return __builtin_shufflevector(a, b, std::integral_constant<int, kSource(Lane)>::value...);
  }(std::make_integer_sequence<int, kLanes>());
}

inline void transpose(const float* from, Index stride, Index rows, Index columns, float* to,
                      Index to_stride) {
  const Index whole_rows = rows / kLanes * kLanes;
  const Index whole_columns = columns / 4 * 4;
  // A line's worth of rows at a time, so that each line of the result is written in one go.
  for (Index top = 0; top < whole_rows; top += kPanelWidth) {
    for (Index column = 0; column < whole_columns; column += 4) {
      for (Index row = top; row < std::min(top + kPanelWidth, whole_rows); row += kLanes) {
        const auto quads = [&](Index down) -> Vector {
          return load_quads<kLanes / 4>(from + ((row + down) * stride) + column, stride);
        };
        const Vector upper_left = shuffle_quads<0, 4, 1, 5>(quads(0), quads(1));
        const Vector upper_right = shuffle_quads<0, 4, 1, 5>(quads(2), quads(3));
        const Vector lower_left = shuffle_quads<2, 6, 3, 7>(quads(0), quads(1));
        const Vector lower_right = shuffle_quads<2, 6, 3, 7>(quads(2), quads(3));
        float* const corner = to + (column * to_stride) + row;
        store(corner, shuffle_quads<0, 1, 4, 5>(upper_left, upper_right));
        store(corner + to_stride, shuffle_quads<2, 3, 6, 7>(upper_left, upper_right));
        store(corner + (2 * to_stride), shuffle_quads<0, 1, 4, 5>(lower_left, lower_right));
        store(corner + (3 * to_stride), shuffle_quads<2, 3, 6, 7>(lower_left, lower_right));
      }
    }
  }
  for (Index column = whole_rows < rows ? 0 : whole_columns; column < columns; ++column) {
    for (Index row = column < whole_columns ? whole_rows : 0; row < rows; ++row) {
      to[(column * to_stride) + row] = from[(row * stride) + column];
    }
  }
}

}  // namespace millrace::kernels::MILLRACE_TARGET
