#pragma once

#include <type_traits>

#include "runtime/kernels/microkernels.h"
#include "runtime/kernels/simd/vector.h"

namespace millrace::kernels::MILLRACE_TARGET {

// A tile of sums fills as many registers as it can, and leaves the rest to the factors: 6 x 16 with
// AVX2 and NEON, and 8 x 32 with AVX-512.
inline constexpr int kTileRows = kLanes == 16 ? 8 : 6;
inline constexpr int kTileVectors = kLanes == 4 ? 4 : 2;
/// A tile of one vector's width needs this many sums to keep the processor busy.
inline constexpr int kNarrowTileRows = 8;

/// Into the second-level cache.
MILLRACE_INLINE void fetch(const float* line) {
  __builtin_prefetch(line, /*rw=*/0, /*locality=*/2);
}

template <int Height, int Width>
struct Tile {
  Vector sums[Height][Width]{};

  template <class Visit>
  MILLRACE_INLINE void for_each(const Visit& visit) {
    MILLRACE_UNROLL
    for (int i = 0; i < Height * Width; ++i) {
      visit(sums[i / Width][i % Width], i / Width, i % Width);
    }
  }

  /// Meanwhile it fetches `lines`, for which there must be enough terms.
  MILLRACE_INLINE void add_terms(const Product& product, const Row (&rows)[Height], Index a,
                                 const float* b, Index terms,
                                 std::span<const float* const> lines = {}, Index terms_a_line = 0) {
    const Index a_step = product.a_step;
    const Index b_step = product.b_step;
    const Index vector_step = kLanes == kPanelWidth ? product.panel_step : kLanes;
    const Index end = a + (terms * a_step);
    const auto add_terms_until = [&](Index stop) __attribute__((always_inline)) {
      // Unrolled, the loop would run out of registers.
      do {
        for_each([&](Vector& sum, int row, int vector) __attribute__((always_inline)) {
          sum = fma(rows[row].a[a], load(b + (vector * vector_step)), sum);
        });
        a += a_step;
        b += b_step;
      } while (a != stop);
    };
    for (const float* const line : lines) {
      fetch(line);
      add_terms_until(a + (terms_a_line * a_step));
    }
    if (a != end) {
      add_terms_until(end);
    }
  }

  /// `extent_of` gives the Whole or Part of each vector in a row.
  template <class ExtentOf>
  MILLRACE_INLINE void finish(const Product& product, const Row (&rows)[Height], Index column,
                              const ExtentOf& extent_of) {
    const auto add = [&](const auto& row_of) __attribute__((always_inline)) {
      for_each([&](Vector& sum, int row, int vector) __attribute__((always_inline)) {
        sum += load(row_of(row) + column + (vector * kLanes), extent_of(vector));
      });
    };
    const auto [bias, addend, relu] = product.epilogue;
    if (product.accumulate) {
      add([&](int row) { return rows[row].c; });
    }
    if (bias != nullptr) {
      add([&](int /*row*/) { return product.epilogue.bias; });
    }
    if (addend != nullptr) {
      add([&](int row) { return product.epilogue.addend + (rows[row].c - product.c_origin); });
    }
    if (relu) {
      for_each([](Vector& sum, int, int) { sum = at_least(sum, Vector{}); });
    }
    for_each([&](Vector& sum, int row, int vector) __attribute__((always_inline)) {
      store(rows[row].c + column + (vector * kLanes), sum, extent_of(vector));
    });
  }

  /// Only the last vector may be partial.
  MILLRACE_INLINE void finish(const Product& product, const Row (&rows)[Height], Index column) {
    const Index last = product.columns - column - ((Width - 1) * kLanes);
    if (last >= kLanes) {
      finish(product, rows, column, [](int /*vector*/) { return Whole{}; });
    } else {
      finish(product, rows, column,
             [&](int vector) { return Part{vector + 1 < Width ? kLanes : last}; });
    }
  }
};

template <int Height>
MILLRACE_INLINE void find_rows(const Rows& all, Index top, Row (&rows)[Height]) {
  MILLRACE_UNROLL
  for (int row = 0; row < Height; ++row) {
    rows[row] = all.list != nullptr ? all.list[top + row]
                                    : Row{all.first.a + ((top + row) * all.a_spacing),
                                          all.first.c + ((top + row) * all.c_spacing)};
  }
}

MILLRACE_INLINE const float* b_at(const Product& product, Index column) {
  const auto at = static_cast<std::size_t>(column);
  return product.b + (at / kPanelWidth * product.panel_step) + (at % kPanelWidth);
}

template <int Height, int Width>
MILLRACE_INLINE void multiply_tile(const Product& product, const Row (&rows)[Height],
                                   Index column) {
  Tile<Height, Width> tile;
  const float* const b = b_at(product, column);
  if (product.prefetch == nullptr) {
    for (const Run& run : product.runs) {
      tile.add_terms(product, rows, run.a, b + run.b, run.terms);
    }
  } else {
    // Such a product is large, so its C is not in the cache either.
    MILLRACE_UNROLL
    for (int row = 0; row < Height; ++row) {
      for (Index line = 0; line < Width * kLanes; line += kPanelWidth) {
        __builtin_prefetch(rows[row].c + column + (Width * kLanes) + line, /*rw=*/1);
      }
    }
    const int log_of_terms = product.prefetch->log_of_terms;
    for (const Run& run : product.runs) {
      tile.add_terms(product, rows, run.a, b + run.b, run.terms,
                     product.prefetch->take(run.terms >> log_of_terms), Index{1} << log_of_terms);
    }
  }
  tile.finish(product, rows, column);
}

template <int Height>
[[gnu::noinline]] void multiply_tiles(const Product& product, const Rows& all, Range which) {
  for (Index top = which.begin; top < which.end; top += Height) {
    Row rows[Height];
    find_rows(all, top, rows);
    Index column = 0;
    if constexpr (Height <= kTileRows) {
      for (; product.columns - column > (kTileVectors - 1) * kLanes;
           column += kTileVectors * kLanes) {
        multiply_tile<Height, kTileVectors>(product, rows, column);
      }
    }
    for (; column < product.columns; column += kLanes) {
      multiply_tile<Height, 1>(product, rows, column);
    }
  }
}

/// Calls `visit` with heights, as types, and the rows to cover with tiles of that height.
template <int Highest, class Visit>
MILLRACE_INLINE void for_each_height(Range rows, const Visit& visit) {
  Index rest = rows.size() % Highest;
  // A low tile has too few sums to keep the processor busy, so it shares with the one before.
  if (Range{1, Highest - 2}.contains(rest) && rows.size() > Highest) {
    rest += Highest;
  }
  if (rest < rows.size()) {
    visit(std::integral_constant<int, Highest>(), Range{rows.begin, rows.end - rest});
  }
  if constexpr (Highest > 1) {
    if (rest > 0) {
      for_each_height<Highest - 1>({rows.end - rest, rows.end}, visit);
    }
  }
}

inline void multiply(const Product& product, const Rows& rows) {
  const auto visit = [&](auto height, Range which) {
    multiply_tiles<height()>(product, rows, which);
  };
  if (product.columns <= kLanes) {
    for_each_height<kNarrowTileRows>({0, rows.count}, visit);
  } else {
    for_each_height<kTileRows>({0, rows.count}, visit);
  }
}

/// These sums are short, so all that `multiply_tiles` decides for each tile would show.
template <int Height>
[[gnu::noinline]] void multiply_plain_tiles(const Product& shared, const Rows& all, Range which) {
  // A copy, which the compiler knows to have no epilogue.
  const Product product{.b = shared.b,
                        .columns = shared.columns,
                        .panel_step = shared.panel_step,
                        .a_step = shared.a_step,
                        .b_step = shared.b_step,
                        .accumulate = shared.accumulate};
  const Rows even{.first = all.first, .a_spacing = all.a_spacing, .c_spacing = all.c_spacing};
  const Index terms = shared.runs.front().terms;
  for (Index top = which.begin; top < which.end; top += Height) {
    Row rows[Height];
    find_rows(even, top, rows);
    const auto compute = [&](auto tile, Index column) __attribute__((always_inline)) {
      tile.add_terms(product, rows, 0, b_at(product, column), terms);
      tile.finish(product, rows, column, [](int /*vector*/) { return Whole{}; });
    };
    Index column = 0;
    for (; column + (kTileVectors * kLanes) <= product.columns; column += kTileVectors * kLanes) {
      compute(Tile<Height, kTileVectors>(), column);
    }
    for (; column < product.columns; column += kLanes) {
      compute(Tile<Height, 1>(), column);
    }
  }
}

inline void multiply_many(const Product& first, const Rows& first_rows, Index count,
                          std::array<Index, 3> steps) {
  Product product = first;
  Rows rows = first_rows;
  for (Index i = 0; i < count; ++i) {
    if (product.prefetch != nullptr) {
      for (const float* const line : product.prefetch->take(product.prefetch->at_once)) {
        fetch(line);
      }
    }
    rows.first = {first_rows.first.a + (i * steps[0]), first_rows.first.c + (i * steps[2])};
    product.b = first.b + (i * steps[1]);
    for_each_height<kTileRows>({0, rows.count}, [&](auto height, Range which) {
      multiply_plain_tiles<height()>(product, rows, which);
    });
  }
}

}  // namespace millrace::kernels::MILLRACE_TARGET
