#pragma once

#include "runtime/kernels/simd/product.h"

namespace millrace::kernels::MILLRACE_TARGET {

template <int Height>
[[gnu::noinline]] void multiply_tiles_by_column(const Product& product, const Row* all,
                                                Range which) {
  for (Index top = which.begin; top < which.end; top += Height) {
    Row rows[Height];
    find_rows({.list = all}, top, rows);
    for_each_vector(product.columns, [&](Index column, auto extent) __attribute__((always_inline)) {
      Tile<Height, 1> tile;
      for (const Run& run : product.runs) {
        const Vector weight = load(product.b + run.b + column, extent);
        tile.for_each([&](Vector& sum, int row, int /*vector*/) __attribute__((always_inline)) {
          sum = fma(load(rows[row].a + (run.a + column), extent), weight, sum);
        });
      }
      tile.finish(product, rows, column, [&](int /*vector*/) { return extent; });
    });
  }
}

inline void multiply_by_column(const Product& product, std::span<const Row> rows) {
  for_each_height<kNarrowTileRows>({0, std::ssize(rows)}, [&](auto height, Range which) {
    multiply_tiles_by_column<height()>(product, rows.data(), which);
  });
}

/// The tile has a sum for each of some runs.
template <int Height>
[[gnu::noinline]] void correlate_runs(const Run* runs, std::span<const Row> rows, Index columns,
                                      float* b) {
  for_each_vector(columns, [&](Index column, auto extent) __attribute__((always_inline)) {
    Tile<Height, 1> tile;
    for (const Row& row : rows) {
      const Vector factor = load(row.c + column, extent);
      tile.for_each([&](Vector& sum, int run, int /*vector*/) __attribute__((always_inline)) {
        sum = fma(load(row.a + column + runs[run].a, extent), factor, sum);
      });
    }
    tile.for_each([&](Vector& sum, int run, int /*vector*/) __attribute__((always_inline)) {
      float* const total = b + runs[run].b + column;
      store(total, load(total, extent) + sum, extent);
    });
  });
}

inline void correlate_by_column(std::span<const Run> runs, std::span<const Row> rows, Index columns,
                                float* b) {
  // Few enough to stay in the cache, and to keep the rounding of a running sum small.
  constexpr std::size_t kRowsAtOnce = 32;
  constexpr int kRunsAtOnce = 9;
  for (std::size_t top = 0; top < rows.size(); top += kRowsAtOnce) {
    const auto some = rows.subspan(top, std::min(kRowsAtOnce, rows.size() - top));
    for_each_height<kRunsAtOnce>({0, std::ssize(runs)}, [&](auto height, Range which) {
      for (Index run = which.begin; run < which.end; run += height()) {
        correlate_runs<height()>(&runs[run], some, columns, b);
      }
    });
  }
}

}  // namespace millrace::kernels::MILLRACE_TARGET
