#pragma once

#include <bit>
#include <vector>

namespace millrace::test {

/// Every balance in which no joined layer starts a chunk.
inline std::vector<std::vector<int>> all_cuts(const std::vector<bool>& joined, int chunks) {
  std::vector<std::vector<int>> cuts;
  for (unsigned mask = 0; mask < 1U << (joined.size() - 1); ++mask) {
    std::vector<int> balance{1};
    bool allowed = std::popcount(mask) + 1 == chunks;
    for (std::size_t layer = 1; layer < joined.size(); ++layer) {
      if ((mask >> (layer - 1) & 1U) != 0) {
        allowed = allowed && !joined[layer];
        balance.push_back(0);
      }
      ++balance.back();
    }
    if (allowed) {
      cuts.push_back(balance);
    }
  }
  return cuts;
}

}  // namespace millrace::test
