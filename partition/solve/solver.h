#pragma once

#include <functional>
#include <limits>
#include <optional>
#include <vector>

namespace millrace {

inline constexpr double kImpossible = std::numeric_limits<double>::infinity();

struct CutProblem {
  int layers = 0;
  int chunks = 0;
  /// Appends to `costs` what the chunk would cost with the one layer `first`, with two layers from
  /// there, and so on. Costs are not negative, and may be kImpossible. It may stop once all further
  /// ones are above `cap`.
  std::function<void(int chunk, int first, double cap, std::vector<double>& costs)> price{};
  /// The layers that must not start a chunk; may be shorter than the model.
  std::vector<bool> joined_to_previous{};
  /// A guess that the costliest chunk needs no more. It saves time, and never changes the result.
  double likely_cap = kImpossible;
};

/// A problem in which a chunk costs the sum of its layers' weights.
CutProblem summing(std::vector<double> weights, int chunks, std::vector<bool> joined = {});

struct Cut {
  /// Layers per chunk, at least one each.
  std::vector<int> balance;
  /// What the costliest chunk costs.
  double bottleneck = 0;
};

// Both are exact, in O(chunks * layers^2), and give nothing if no cut is possible.

/// The cut whose costliest chunk costs least. Among such cuts it takes the most even one, by the
/// sum of squares.
std::optional<Cut> best_cut(const CutProblem& problem);

/// Among the cuts whose chunks all cost at most `cap`, the one with the least sum of `toll`.
std::optional<std::vector<int>> cheapest_cut(
    const CutProblem& problem, double cap, const std::function<double(int chunk, int first)>& toll);

}  // namespace millrace
