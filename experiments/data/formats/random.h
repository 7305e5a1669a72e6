#pragma once

#include <cstdint>

namespace millrace::experiments {

/// SplitMix64. The distributions and the shuffle of <random> differ between standard libraries,
/// and a seed must mean the same data everywhere.
class Random {
 public:
  /// Each `stream` of a `seed` is a sequence of its own.
  Random(std::uint64_t seed, std::uint64_t stream) : state_(mix(mix(seed + kIncrement) + stream)) {}

  std::uint64_t next() { return mix(state_ += kIncrement); }

  /// From 0 to `bound` - 1. The bias, below `bound` / 2^64, is too small to matter.
  std::uint64_t below(std::uint64_t bound) { return next() % bound; }

  double between(double low, double high) {
    return low + ((high - low) * static_cast<double>(next() >> 11U) * 0x1p-53);
  }

 private:
  static constexpr std::uint64_t kIncrement = 0x9e3779b97f4a7c15;

  static constexpr std::uint64_t mix(std::uint64_t bits) {
    bits = (bits ^ (bits >> 30U)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27U)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31U);
  }

  std::uint64_t state_;
};

}  // namespace millrace::experiments
