#pragma once

// The matrix product C = A B, to which linear layers and all passes of a convolution reduce.

#include <span>

#include "runtime/kernels/range.h"

namespace millrace::kernels {

/// B comes in panels of this many adjacent columns: one cache line.
inline constexpr Index kPanelWidth = 16;

/// So many rows make whole tiles of sums at every vector width.
inline constexpr Index kWholeTiles = 24;

/// Consecutive terms of a sum, and the offsets in A and B of the first one's factors.
struct Run {
  Index a;
  Index b;
  Index terms;
};

/// Adds a run to a list, or lengthens the last one if this continues it.
inline void append(auto& runs, const Run& run, Index a_step, Index b_step) {
  if (!runs.empty() && runs.back().a + (runs.back().terms * a_step) == run.a &&
      runs.back().b + (runs.back().terms * b_step) == run.b) {
    runs.back().terms += run.terms;
  } else {
    runs.push_back(run);
  }
}

/// What happens to the finished sums of a product or a convolution, in this order.
struct Epilogue {
  /// A number for each column, or null.
  const float* bias = nullptr;
  /// Laid out as the result, or null.
  const float* addend = nullptr;
  bool relu = false;

  [[nodiscard]] Epilogue from_column(Index column) const {
    return {bias != nullptr ? bias + column : nullptr, addend, relu};
  }
};

/// Where a kernel's result goes.
struct Output {
  float* data = nullptr;
  /// Whether to add to what is there, before the epilogue.
  bool accumulate = false;
  Epilogue epilogue{};
};

/// Memory that a product brings into the cache, a line at a time, for the work that follows.
/// Reading weights or images mostly waits and multiplying only computes, so the two overlap.
struct Prefetch {
  /// An address in each line that is left to fetch.
  std::span<const float* const> lines{};
  /// `multiply` fetches a line in each so many terms of a tile, as a power of two.
  int log_of_terms = 0;
  /// `multiply_many` fetches so many before each product.
  Index at_once = 0;

  std::span<const float* const> take(Index most) {
    const auto taken = lines.first(std::min(most, std::ssize(lines)));
    lines = lines.subspan(taken.size());
    return taken;
  }
};

/// All of a product but the rows of A and C. Rows may lie anywhere and a sum may have gaps, so
/// images are read in place and padding is skipped.
struct Product {
  /// It is read in whole panels, past its last column.
  const float* b = nullptr;
  Index columns = 0;
  Index panel_step = kPanelWidth;

  std::span<const Run> runs{};
  /// From one term's factor to the next one's.
  Index a_step = 1;
  Index b_step = kPanelWidth;

  /// Whether to add to C, before the epilogue.
  bool accumulate = false;
  Epilogue epilogue{};
  /// The place in C to which the start of the addend belongs.
  const float* c_origin = nullptr;
  Prefetch* prefetch = nullptr;
};

/// A row of A, and the row of C that it makes.
struct Row {
  const float* a;
  float* c;
};

/// Rows in a list or, if that is null, evenly spaced ones.
struct Rows {
  Index count = 0;
  const Row* list = nullptr;
  Row first{};
  Index a_spacing = 0;
  Index c_spacing = 0;
};

}  // namespace millrace::kernels
