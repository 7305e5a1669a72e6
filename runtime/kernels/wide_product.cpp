#include "runtime/kernels/wide_product.h"

#include <ATen/Version.h>
#include <immintrin.h>

#include <array>

#define MILLRACE_AVX512 __attribute__((target("avx512f")))

namespace millrace::kernels {
namespace {

/// One vector is a panel's width, and it takes eight sums to keep the processor busy.
constexpr int kWideRows = 8;

template <int Height, int Panels, class Rows>
[[gnu::always_inline]] MILLRACE_AVX512 inline void multiply_wide_tile(const Product& product,
                                                                      const Rows& rows, Index top,
                                                                      Index column) {
  __m512 sums[Height][Panels];
  std::array<const float*, Height> a;
#pragma GCC unroll 8
  for (int row = 0; row < Height; ++row) {
    a[row] = rows[top + row].a;
    for (__m512& sum : sums[row]) {
      sum = _mm512_setzero_ps();
    }
  }
  for (const Run& run : product.runs) {
    const float* b = product.b + (column / kPanelWidth * product.panel_step) + run.b;
    const Index end = run.a + (run.terms * product.a_step);
    for (Index term = run.a; term != end; term += product.a_step, b += product.b_step) {
#pragma GCC unroll 16
      for (int i = 0; i < Height * Panels; ++i) {
        __m512& sum = sums[i / Panels][i % Panels];
        sum = _mm512_fmadd_ps(_mm512_set1_ps(a[i / Panels][term]),
                              _mm512_loadu_ps(b + (i % Panels * product.panel_step)), sum);
      }
    }
  }
  const bool accumulate = product.accumulate;
  const float* const bias = product.bias;
#pragma GCC unroll 16
  for (int i = 0; i < Height * Panels; ++i) {
    float* const c = rows[top + (i / Panels)].c;
    const float* const addend = accumulate ? c : bias;
    const Index at = column + (i % Panels * kPanelWidth);
    const __m512 sum = sums[i / Panels][i % Panels];
    _mm512_storeu_ps(c + at, addend != nullptr ? sum + _mm512_loadu_ps(addend + at) : sum);
  }
}

template <int Height, class Rows>
MILLRACE_AVX512 void multiply_wide_tiles(const Product& shared, const Rows& all_rows, Range which) {
  // Copies, which the compiler knows that no store changes.
  const Product product = shared;
  const Rows rows = all_rows;
  for (Index top = which.begin; top < which.end; top += Height) {
    for (Index column = 0; column < product.columns; column += 2 * kPanelWidth) {
      if (product.columns - column > kPanelWidth) {
        multiply_wide_tile<Height, 2>(product, rows, top, column);
      } else {
        multiply_wide_tile<Height, 1>(product, rows, top, column);
      }
    }
  }
}

template <class Rows>
void multiply_wide_rows(const Product& product, const Rows& rows) {
  static constexpr std::array kByHeight{multiply_wide_tiles<1, Rows>, multiply_wide_tiles<2, Rows>,
                                        multiply_wide_tiles<3, Rows>, multiply_wide_tiles<4, Rows>,
                                        multiply_wide_tiles<5, Rows>, multiply_wide_tiles<6, Rows>,
                                        multiply_wide_tiles<7, Rows>};
  const Index count = std::ssize(rows);
  const Index rest = count % kWideRows;
  multiply_wide_tiles<kWideRows>(product, rows, {0, count - rest});
  if (rest > 0) {
    kByHeight[rest - 1](product, rows, {count - rest, count});
  }
}

}  // namespace

bool suits_wide_vectors(const Product& product) {
  // Zen 4 has AVX-512, but multiplies in halves.
  static const bool is_wide =
      at::get_cpu_capability() == "AVX512" && !__builtin_cpu_is("amdfam19h");
  return is_wide && product.columns % kPanelWidth == 0;
}

void multiply_wide(const Product& product, std::span<const Row> rows) {
  multiply_wide_rows(product, rows);
}

void multiply_wide(const Product& product, EvenlySpacedRows rows) {
  multiply_wide_rows(product, rows);
}

}  // namespace millrace::kernels
