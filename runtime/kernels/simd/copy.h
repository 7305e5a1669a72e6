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

/// The lane of two joined vectors from which `shuffle_quads` fills a lane.
constexpr int source_of(int lane, int lanes, std::array<int, 4> picks) {
  return (lane / 4 * 4) + (picks[lane % 4] % 4) + (picks[lane % 4] / 4 * lanes);
}

/// In each group of four lanes, picks four of the eight that `a` and `b` have there.
template <int... Picks, class Floats, int... Lane>
MILLRACE_INLINE Floats shuffle_quads(Floats a, Floats b,
                                     std::integer_sequence<int, Lane...> /*lanes*/) {
  return __builtin_shufflevector(
      a, b, std::integral_constant<int, source_of(Lane, sizeof...(Lane), {Picks...})>::value...);
}

/// Turns four columns of `Rows` rows into four rows.
template <int Rows>
MILLRACE_INLINE void transpose_columns(const float* from, Index stride, float* to,
                                       Index to_stride) {
  constexpr auto kAll = std::make_integer_sequence<int, Rows>();
  const auto quads = [&](Index row) { return load_quads<Rows / 4>(from + (row * stride), stride); };
  const auto put = [&](Index row, auto floats) {
    std::memcpy(to + (row * to_stride), &floats, sizeof floats);
  };
  const auto upper_left = shuffle_quads<0, 4, 1, 5>(quads(0), quads(1), kAll);
  const auto upper_right = shuffle_quads<0, 4, 1, 5>(quads(2), quads(3), kAll);
  const auto lower_left = shuffle_quads<2, 6, 3, 7>(quads(0), quads(1), kAll);
  const auto lower_right = shuffle_quads<2, 6, 3, 7>(quads(2), quads(3), kAll);
  put(0, shuffle_quads<0, 1, 4, 5>(upper_left, upper_right, kAll));
  put(1, shuffle_quads<2, 3, 6, 7>(upper_left, upper_right, kAll));
  put(2, shuffle_quads<0, 1, 4, 5>(lower_left, lower_right, kAll));
  put(3, shuffle_quads<2, 3, 6, 7>(lower_left, lower_right, kAll));
}

inline void transpose(const float* from, Index stride, Index rows, Index columns, float* to,
                      Index to_stride) {
  const Index whole_rows = rows / 4 * 4;
  const Index whole_columns = columns / 4 * 4;
  // In squares of a cache line's side, so that no line has to stay in the cache for long.
  for (Index top = 0; top < whole_rows; top += kPanelWidth) {
    const Index bottom = std::min(top + kPanelWidth, whole_rows);
    for (Index left = 0; left < whole_columns; left += kPanelWidth) {
      const Index right = std::min(left + kPanelWidth, whole_columns);
      Index row = top;
      const auto transpose_rows = [&](auto count) __attribute__((always_inline)) {
        for (; row + count() <= bottom; row += count()) {
          for (Index column = left; column < right; column += 4) {
            transpose_columns<count()>(from + (row * stride) + column, stride,
                                       to + (column * to_stride) + row, to_stride);
          }
        }
      };
      transpose_rows(std::integral_constant<int, kLanes>());
      transpose_rows(std::integral_constant<int, 4>());
    }
  }
  for (Index column = whole_rows < rows ? 0 : whole_columns; column < columns; ++column) {
    for (Index row = column < whole_columns ? whole_rows : 0; row < rows; ++row) {
      to[(column * to_stride) + row] = from[(row * stride) + column];
    }
  }
}

}  // namespace millrace::kernels::MILLRACE_TARGET
