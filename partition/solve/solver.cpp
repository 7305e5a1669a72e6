#include "partition/solve/solver.h"

#include <algorithm>

namespace millrace {
namespace {

struct Solution {
  double score = kImpossible;
  std::vector<int> balance{};
};

double no_toll(int /*chunk*/, int /*first*/) { return 0; }

/// The cut with the lowest score among those whose chunks all cost at most `cap`.
/// `extend(score, cost)` adds a chunk to a score, and must not fall when the score rises.
template <class Extend>
Solution solve(const CutProblem& problem, double cap, const std::function<double(int, int)>& toll,
               Extend extend) {
  const int layers = problem.layers;
  const auto may_start_chunk = [&](int layer) {
    return layer == 0 || layer >= std::ssize(problem.joined_to_previous) ||
           !problem.joined_to_previous[layer];
  };

  // best[end]: the score of the first `end` layers in the chunks so far.
  std::vector<double> best(layers + 1, kImpossible);
  best[0] = 0;
  std::vector<std::vector<int>> starts(problem.chunks, std::vector<int>(layers + 1));
  std::vector<double> costs;
  for (int chunk = 0; chunk < problem.chunks; ++chunk) {
    std::vector<double> next(layers + 1, kImpossible);
    for (int first = chunk; first < layers; ++first) {
      if (best[first] == kImpossible || !may_start_chunk(first)) {
        continue;
      }
      costs.clear();
      problem.price(chunk, first, cap, costs);
      const double before = best[first] + toll(chunk, first);
      int end = first;
      for (const double cost : costs) {
        ++end;
        if (cost <= cap && cost != kImpossible && extend(before, cost) < next[end]) {
          next[end] = extend(before, cost);
          starts[chunk][end] = first;
        }
      }
    }
    best = std::move(next);
  }

  Solution solution{best[layers], std::vector<int>(problem.chunks)};
  for (int chunk = problem.chunks - 1, end = layers; chunk >= 0; end = starts[chunk--][end]) {
    solution.balance[chunk] = end - starts[chunk][end];
  }
  return solution;
}

}  // namespace

CutProblem summing(std::vector<double> weights, int chunks, std::vector<bool> joined) {
  const int layers = static_cast<int>(weights.size());
  auto price = [weights = std::move(weights)](int, int first, double cap,
                                              std::vector<double>& costs) {
    double sum = 0;
    for (auto weight = weights.begin() + first; weight != weights.end() && sum <= cap; ++weight) {
      costs.push_back(sum += *weight);
    }
  };
  return {layers, chunks, std::move(price), std::move(joined)};
}

std::optional<Cut> best_cut(const CutProblem& problem) {
  const auto worst = [](double so_far, double cost) { return std::max(so_far, cost); };
  double bottleneck = solve(problem, problem.likely_cap, no_toll, worst).score;
  if (bottleneck == kImpossible && problem.likely_cap != kImpossible) {
    bottleneck = solve(problem, kImpossible, no_toll, worst).score;
  }
  if (bottleneck == kImpossible) {
    return std::nullopt;
  }
  const auto squares = [](double sum, double cost) { return sum + cost * cost; };
  return Cut{solve(problem, bottleneck, no_toll, squares).balance, bottleneck};
}

std::optional<std::vector<int>> cheapest_cut(
    const CutProblem& problem, double cap,
    const std::function<double(int chunk, int first)>& toll) {
  Solution solution = solve(problem, cap, toll, [](double sum, double) { return sum; });
  return solution.score == kImpossible ? std::nullopt : std::optional(std::move(solution.balance));
}

}  // namespace millrace
