#include "runtime/kernels/product.h"

#include <array>

#include "runtime/kernels/avx2.h"
#include "runtime/kernels/wide_product.h"

namespace millrace::kernels {
namespace {

// The sums stay in registers only if every loop over them is unrolled.
template <int Height, int Width, class Rows>
[[gnu::always_inline]] MILLRACE_AVX2 inline void multiply_tile(const Product& product,
                                                               const Rows& rows, Index top,
                                                               const float* panel, Index column) {
  __m256 sums[Height][Width];
  std::array<const float*, Height> a;
#pragma GCC unroll 6
  for (int row = 0; row < Height; ++row) {
    a[row] = rows[top + row].a;
    for (__m256& sum : sums[row]) {
      sum = _mm256_setzero_ps();
    }
  }
  for (const Run& run : product.runs) {
    const float* b = panel + run.b;
    const Index end = run.a + (run.terms * product.a_step);
    for (Index term = run.a; term != end; term += product.a_step, b += product.b_step) {
#pragma GCC unroll 6
      for (int row = 0; row < Height; ++row) {
        const __m256 factor = _mm256_set1_ps(a[row][term]);
#pragma GCC unroll 2
        for (int v = 0; v < Width; ++v) {
          sums[row][v] = _mm256_fmadd_ps(factor, load(b + (v * kLanes)), sums[row][v]);
        }
      }
    }
  }
  const Index columns = product.columns - column;
  const bool accumulate = product.accumulate;
  const float* const bias = product.bias;
  if (columns >= Width * kLanes && !accumulate && bias == nullptr) {
#pragma GCC unroll 12
    for (int i = 0; i < Height * Width; ++i) {
      store(rows[top + (i / Width)].c + column + (i % Width * kLanes), sums[i / Width][i % Width]);
    }
    return;
  }
#pragma GCC unroll 6
  for (int row = 0; row < Height; ++row) {
    float* const c = rows[top + row].c;
    const float* const addend = accumulate ? c : bias;
#pragma GCC unroll 2
    for (int v = 0; v < Width; ++v) {
      const Index at = column + (v * kLanes);
      const Index count = v + 1 < Width ? kLanes : columns - (v * kLanes);
      const __m256 sum = sums[row][v];
      store(c + at, addend != nullptr ? sum + load(addend + at, count) : sum, count);
    }
  }
}

template <int Height, class Rows>
MILLRACE_AVX2 void multiply_tiles(const Product& product, const Rows& all_rows, Range which) {
  // A copy, which the compiler knows that no store changes.
  const Rows rows = all_rows;
  for (Index top = which.begin; top < which.end; top += Height) {
    const float* panel = product.b;
    for (Index column = 0; column < product.columns; column += kPanelWidth) {
      if (product.columns - column > kLanes) {
        multiply_tile<Height, 2>(product, rows, top, panel, column);
      } else {
        multiply_tile<Height, 1>(product, rows, top, panel, column);
      }
      panel += product.panel_step;
    }
  }
}

template <class Rows>
void multiply_rows(const Product& product, const Rows& rows) {
  if (suits_wide_vectors(product)) {
    multiply_wide(product, rows);
    return;
  }
  const Index count = std::ssize(rows);
  // A tile of two rows has too few sums to keep the processor busy, so eight rows make two of four.
  const Index rest = count % kTileRows == 2 && count > 2 ? 8 : count % kTileRows;
  static constexpr std::array kByHeight{multiply_tiles<1, Rows>, multiply_tiles<2, Rows>,
                                        multiply_tiles<3, Rows>, multiply_tiles<4, Rows>,
                                        multiply_tiles<5, Rows>};
  multiply_tiles<kTileRows>(product, rows, {0, count - rest});
  if (rest > 0) {
    kByHeight[(rest == 8 ? 4 : rest) - 1](product, rows, {count - rest, count});
  }
}

}  // namespace

void multiply(const Product& product, std::span<const Row> rows) { multiply_rows(product, rows); }

void multiply(const Product& product, EvenlySpacedRows rows) { multiply_rows(product, rows); }

}  // namespace millrace::kernels
