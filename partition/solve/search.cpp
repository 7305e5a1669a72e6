#include "partition/solve/search.h"

#include <algorithm>
#include <map>
#include <set>

#include "runtime/plan/cut.h"

namespace millrace {
namespace {

/// Actions to simulate for neighbouring cuts. It keeps a large problem to a fraction of a second.
constexpr std::size_t kNeighbourEffort = 400'000;
/// A more intricate schedule has to win by more than the profile's noise.
constexpr double kClearlyFaster = 0.98;

double score_of(const Proposal& proposal) { return proposal.forecast.score(); }

double limit_of(const Scenario& scenario, int chunk) {
  return scenario.seat_of(chunk).memory_limit / scenario.topology.chunks_per_stage;
}

/// The cuts of one scenario that have been simulated, and fit.
class Ranking {
 public:
  Ranking(const Forecaster& forecaster, std::vector<bool> joined)
      : forecaster_(forecaster), joined_(std::move(joined)) {}

  void consider(const std::vector<int>& balance) {
    if (!is_possible(balance) || !seen_.insert(balance).second) {
      return;
    }
    if (Proposal proposal{0, balance, forecaster_.forecast(balance)}; proposal.forecast.fits) {
      const auto place = std::ranges::upper_bound(ranked_, score_of(proposal), {}, score_of);
      ranked_.insert(place, std::move(proposal));
    }
  }

  /// Moves one boundary of the best cut at a time, for as long as that gives a better one.
  void consider_neighbours() {
    for (std::vector<int> best; !ranked_.empty() && best != ranked_.front().balance;) {
      best = ranked_.front().balance;
      for (const int shift : {1, -1, 2, -2, 3, -3, 6, -6}) {
        for (std::size_t piece = 1; piece < best.size(); ++piece) {
          if (seen_.size() * forecaster_.effort() > kNeighbourEffort) {
            return;
          }
          std::vector<int> moved = best;
          moved[piece - 1] += shift;
          moved[piece] -= shift;
          consider(moved);
        }
      }
    }
  }

  [[nodiscard]] const std::vector<Proposal>& ranked() const { return ranked_; }

 private:
  [[nodiscard]] bool is_possible(const std::vector<int>& balance) const {
    return !balance.empty() && std::ranges::min(balance) >= 1 && keeps_together(balance, joined_);
  }

  const Forecaster& forecaster_;
  std::vector<bool> joined_;
  std::set<std::vector<int>> seen_;
  std::vector<Proposal> ranked_;
};

}  // namespace

CutProblem time_problem(const Profile& profile, const Scenario& scenario,
                        const Forecaster& forecaster) {
  std::vector<double> crowding;
  crowding.reserve(scenario.topology.chunks());
  for (int chunk = 0; chunk < scenario.topology.chunks(); ++chunk) {
    crowding.push_back(scenario.crowding(scenario.topology.stage_of(chunk)));
  }
  Piece whole = forecaster.piece(0, 0);
  for (int layer = 0; layer < profile.layer_count(); ++layer) {
    whole.add_layer();
  }
  const double even_share = crowding[0] * whole.seconds().total() / scenario.topology.chunks();

  const auto price = [&, crowding](int chunk, int first, double cap, std::vector<double>& costs) {
    Piece piece = forecaster.piece(chunk, first);
    const double link = scenario.microbatches_each() * piece.activation_transfer();
    const double limit = limit_of(scenario, chunk);
    for (int layer = first; layer < profile.layer_count(); ++layer) {
      piece.add_layer();
      const double cost = std::max(link, crowding[chunk] * piece.seconds().total());
      if (cost > cap || piece.least_bytes() > limit) {
        return;
      }
      costs.push_back(piece.bytes() <= limit ? cost : kImpossible);
    }
  };
  return {profile.layer_count(), scenario.topology.chunks(), price,
          joined_layers(profile, scenario), 3 * even_share};
}

std::vector<int> leanest_cut(const Profile& profile, const Scenario& scenario) {
  if (!scenario.balance.empty()) {
    return scenario.balance;
  }
  const Forecaster forecaster(profile, scenario);
  const auto price = [&](int chunk, int first, double cap, std::vector<double>& costs) {
    Piece piece = forecaster.piece(chunk, first);
    const double limit = std::max(limit_of(scenario, chunk), 1.0);
    for (int layer = first; layer < profile.layer_count() && piece.least_bytes() / limit <= cap;
         ++layer) {
      piece.add_layer();
      costs.push_back(piece.bytes() / limit);
    }
  };
  const std::optional<Cut> cut = best_cut({profile.layer_count(), scenario.topology.chunks(), price,
                                           joined_layers(profile, scenario), 2});
  return cut ? cut->balance : std::vector<int>();
}

std::vector<Proposal> best_cuts(const Profile& profile, const Scenario& scenario) {
  const Forecaster forecaster(profile, scenario);
  const CutProblem problem = time_problem(profile, scenario, forecaster);
  Ranking ranking(forecaster, problem.joined_to_previous);
  if (!scenario.balance.empty()) {
    ranking.consider(scenario.balance);
    return ranking.ranked();
  }

  if (const std::optional<Cut> cut = best_cut(problem)) {
    ranking.consider(cut->balance);
    const auto transfers = [&](int chunk, int first) {
      const Piece piece = forecaster.piece(chunk, first);
      return piece.activation_transfer() + piece.gradient_transfer();
    };
    for (const double slack : {1.0, 1.05, 1.2, 1.6}) {
      ranking.consider(
          cheapest_cut(problem, slack * cut->bottleneck, transfers).value_or(cut->balance));
    }
  } else if (scenario.topology.chunks_per_stage > 1) {
    // A stage's chunks may fit together although one is over its share.
    ranking.consider(leanest_cut(profile, scenario));
  }
  ranking.consider_neighbours();
  return ranking.ranked();
}

std::vector<Proposal> best_proposals(const Profile& profile, std::span<const Scenario> scenarios) {
  std::map<std::pair<int, int>, std::vector<Proposal>> by_size;
  for (int index = 0; index < std::ssize(scenarios); ++index) {
    std::vector<Proposal> cuts = best_cuts(profile, scenarios[index]);
    for (Proposal& cut : cuts) {
      cut.scenario = index;
    }
    const Topology& topology = scenarios[index].topology;
    std::vector<Proposal>& kept = by_size[{topology.stages * topology.replicas, topology.replicas}];
    if (kept.empty() || (!cuts.empty() && score_of(cuts[0]) < kClearlyFaster * score_of(kept[0]))) {
      kept = std::move(cuts);
    }
  }
  std::vector<Proposal> proposals;
  double to_beat = kImpossible;
  for (const auto& [size, cuts] : by_size) {
    // More stages have to earn their devices, and replicas their copies of the weights.
    if (!cuts.empty() && score_of(cuts[0]) < kClearlyFaster * to_beat) {
      to_beat = score_of(cuts[0]);
      proposals.insert(proposals.end(), cuts.begin(), cuts.end());
    }
  }
  std::ranges::stable_sort(proposals, {}, score_of);
  return proposals;
}

}  // namespace millrace
