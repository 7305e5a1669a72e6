#pragma once

#include <algorithm>
#include <cstdint>

namespace millrace::kernels {

using Index = std::int64_t;

constexpr Index divide_up(Index count, Index by) { return (count + by - 1) / by; }

struct Range {
  Index begin = 0;
  Index end = 0;

  [[nodiscard]] Index size() const { return end - begin; }
  [[nodiscard]] bool contains(Index index) const { return begin <= index && index < end; }

  /// One of `count` nearly equal parts, each made of whole units but for the range's end.
  [[nodiscard]] Range part(Index index, Index count, Index unit = 1) const {
    const Index units = divide_up(size(), unit);
    return {begin + (units * index / count * unit),
            std::min(end, begin + (units * (index + 1) / count * unit))};
  }
};

/// Cuts `range` into nearly equal parts of whole units, no longer than `most` or than one unit.
template <class Visit>
void for_each_block(Range range, Index most, Index unit, const Visit& visit) {
  const Index count = divide_up(divide_up(range.size(), unit), std::max<Index>(most / unit, 1));
  for (Index index = 0; index < count; ++index) {
    visit(range.part(index, count, unit));
  }
}

}  // namespace millrace::kernels
