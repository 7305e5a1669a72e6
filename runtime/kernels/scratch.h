#pragma once

#include <vector>

#include "runtime/kernels/range.h"

namespace millrace::kernels {

inline constexpr Index kLineFloats = 16;

/// So many floats of a matrix stay in a core's second-level cache, beside what streams past them.
inline constexpr Index kCachedFloats = 40 * 1024;

/// The distance to put between blocks of `floats` that are used together. An odd number of cache
/// lines keeps them from competing for the same sets of the cache.
constexpr Index skewed(Index floats) { return (divide_up(floats, kLineFloats) | 1) * kLineFloats; }

/// Memory that a thread keeps from call to call, so that it stays in the cache.
template <class Number = float>
class Scratch {
 public:
  /// Aligned to a cache line, and with room for a line more. The contents are stale.
  Number* reserve(Index count) {
    if (const Index lines = (count / kLineFloats) + 2; lines > std::ssize(lines_)) {
      lines_ = std::vector<Line>(lines);
    }
    return lines_.front().values;
  }

  Number* zeros(Index count) {
    Number* const values = reserve(count);
    std::fill_n(values, count + kLineFloats, 0);
    return values;
  }

 private:
  struct alignas(kLineFloats * sizeof(float)) Line {
    Number values[kLineFloats];
  };
  std::vector<Line> lines_;
};

}  // namespace millrace::kernels
