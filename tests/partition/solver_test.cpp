#include "partition/solve/solver.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <random>

#include "tests/partition/brute_force.h"

namespace millrace::test {
namespace {

/// For each chunk, what each layer adds; and for each layer, what a chunk that starts there adds.
struct Table {
  std::vector<std::vector<double>> costs;
  std::vector<bool> joined;
  std::vector<double> tolls = std::vector<double>(joined.size());

  [[nodiscard]] CutProblem problem() const {
    const auto price = [this](int chunk, int first, double, std::vector<double>& out) {
      double sum = 0;
      for (std::size_t layer = first; layer < joined.size(); ++layer) {
        out.push_back(sum += costs[chunk][layer]);
      }
    };
    return {static_cast<int>(joined.size()), static_cast<int>(costs.size()), price, joined};
  }

  /// The costliest chunk, and the sum of the chunks' squares. Summed here, not by the solver.
  [[nodiscard]] std::pair<double, double> score(const std::vector<int>& balance) const {
    std::pair<double, double> result;
    int layer = 0;
    for (std::size_t chunk = 0; chunk < balance.size(); ++chunk) {
      double cost = 0;
      for (int left = balance[chunk]; left > 0; --left) {
        cost += costs[chunk].at(layer++);
      }
      result = {std::max(result.first, cost), result.second + cost * cost};
    }
    return result;
  }

  [[nodiscard]] double toll(const std::vector<int>& balance) const {
    double sum = 0;
    for (std::size_t chunk = 0, first = 0; chunk < balance.size(); first += balance[chunk++]) {
      sum += tolls[first];
    }
    return sum;
  }
};

void expect_as_good_as_brute_force(const Table& table, double likely_cap = kImpossible) {
  CutProblem problem = table.problem();
  problem.likely_cap = likely_cap;
  std::vector<std::vector<int>> cuts = all_cuts(table.joined, problem.chunks);
  const std::optional<Cut> cut = best_cut(problem);
  ASSERT_EQ(cut.has_value(), !cuts.empty());
  if (!cut) {
    return;
  }
  const auto score = [&](const std::vector<int>& balance) { return table.score(balance); };
  ASSERT_THAT(cuts, testing::Contains(cut->balance));
  ASSERT_EQ(score(cut->balance), score(std::ranges::min(cuts, {}, score)));
  ASSERT_EQ(cut->bottleneck, score(cut->balance).first);

  const double cap = 1.5 * cut->bottleneck;
  std::erase_if(cuts, [&](const auto& balance) { return score(balance).first > cap; });
  const auto toll = [&](const std::vector<int>& balance) { return table.toll(balance); };
  const std::vector<int> cheapest =
      cheapest_cut(problem, cap, [&](int, int first) { return table.tolls[first]; }).value();
  ASSERT_THAT(cuts, testing::Contains(cheapest));
  ASSERT_EQ(toll(cheapest), toll(std::ranges::min(cuts, {}, toll)));
}

Table on_equal_devices(const std::vector<double>& costs, int chunks) {
  return {std::vector(chunks, costs), std::vector<bool>(costs.size())};
}

TEST(Solver, EqualsBruteForceOnRandomCostsDevicesAndNoCutRanges) {
  std::mt19937 random(0);
  for (int dry_run = 0; dry_run < 1500; ++dry_run) {
    const std::size_t layers = 1 + random() % 10;
    // Few distinct costs, so that ties are common.
    const auto draw = [&] { return static_cast<double>(random() % (dry_run % 2 == 0 ? 4 : 1000)); };
    Table table = on_equal_devices(std::vector<double>(layers), 1 + random() % 6);
    for (std::vector<double>& row : table.costs) {
      std::ranges::generate(row, draw);
      row = dry_run % 3 == 0 ? row : table.costs.front();
    }
    std::ranges::generate(table.tolls, draw);
    for (std::size_t layer = 1; layer < layers; ++layer) {
      table.joined[layer] = random() % 6 == 0;
    }
    ASSERT_NO_FATAL_FAILURE(expect_as_good_as_brute_force(table, draw())) << dry_run;
  }
}

TEST(Solver, LeavesNoChunkEmpty) {
  for (const std::vector<double>& costs : {std::vector<double>(8, 1), std::vector<double>(8, 0),
                                           std::vector<double>{1, 1, 1e9, 1, 1, 1, 1, 1}}) {
    for (int chunks = 1; chunks <= 9; ++chunks) {
      expect_as_good_as_brute_force(on_equal_devices(costs, chunks));
    }
  }
}

TEST(Solver, EvensOutWhatAGiantLayerLeavesFree) {
  EXPECT_THAT(best_cut(summing({100, 1, 1, 1, 1, 1, 1}, 3)).value().balance,
              testing::ElementsAre(1, 3, 3));
}

}  // namespace
}  // namespace millrace::test
