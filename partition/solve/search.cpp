#include "partition/solve/search.h"

#include <algorithm>
#include <map>
#include <set>

#include "partition/solve/solver.h"
#include "runtime/schedule/plans.h"

namespace millrace {
namespace {

/// Actions to simulate for neighbouring cuts. It keeps a large problem to a fraction of a second.
constexpr std::size_t kNeighbourEffort = 400'000;
/// A more intricate schedule has to win by more than the profile's noise.
constexpr double kClearlyFaster = 0.98;

double score_of(const CandidateCut& cut) { return cut.estimate.score(); }

double limit_of(const Candidate& candidate, int chunk) {
  return candidate.device_of(chunk).memory_limit / candidate.topology.chunks_per_stage;
}

/// The cuts of one candidate that have been simulated, and fit.
class Ranking {
 public:
  Ranking(const CostModel& cost_model, std::vector<bool> joined)
      : cost_model_(cost_model), joined_(std::move(joined)) {}

  void consider(const std::vector<int>& balance) {
    if (!is_possible(balance) || !seen_.insert(balance).second) {
      return;
    }
    if (CandidateCut cut{0, balance, cost_model_.estimate(balance)}; cut.estimate.fits) {
      const auto place = std::ranges::upper_bound(ranked_, score_of(cut), {}, score_of);
      ranked_.insert(place, std::move(cut));
    }
  }

  /// Moves one boundary of the best cut at a time, for as long as that gives a better one.
  void consider_neighbours() {
    for (std::vector<int> best; !ranked_.empty() && best != ranked_.front().balance;) {
      best = ranked_.front().balance;
      for (const int shift : {1, -1, 2, -2, 3, -3, 6, -6}) {
        for (std::size_t chunk = 1; chunk < best.size(); ++chunk) {
          if (seen_.size() * cost_model_.effort() > kNeighbourEffort) {
            return;
          }
          std::vector<int> moved = best;
          moved[chunk - 1] += shift;
          moved[chunk] -= shift;
          consider(moved);
        }
      }
    }
  }

  [[nodiscard]] const std::vector<CandidateCut>& ranked() const { return ranked_; }

 private:
  [[nodiscard]] bool is_possible(const std::vector<int>& balance) const {
    return !balance.empty() && std::ranges::min(balance) >= 1 && keeps_together(balance, joined_);
  }

  const CostModel& cost_model_;
  std::vector<bool> joined_;
  std::set<std::vector<int>> seen_;
  std::vector<CandidateCut> ranked_;
};

}  // namespace

CutProblem time_problem(const Profile& profile, const Candidate& candidate,
                        const CostModel& cost_model) {
  std::vector<double> crowding;
  crowding.reserve(candidate.topology.chunks());
  for (int chunk = 0; chunk < candidate.topology.chunks(); ++chunk) {
    crowding.push_back(candidate.crowding(candidate.topology.stage_of(chunk)));
  }
  ChunkCost whole = cost_model.empty_chunk(0, 0);
  for (int layer = 0; layer < profile.layer_count(); ++layer) {
    whole.add_layer();
  }
  const double even_share = crowding[0] * whole.seconds().total() / candidate.topology.chunks();

  const auto price = [&, crowding](int chunk, int first, double cap, std::vector<double>& costs) {
    ChunkCost layers = cost_model.empty_chunk(chunk, first);
    const double link = candidate.microbatches_each() * layers.activation_transfer();
    const double limit = limit_of(candidate, chunk);
    for (int layer = first; layer < profile.layer_count(); ++layer) {
      layers.add_layer();
      const double cost = std::max(link, crowding[chunk] * layers.seconds().total());
      if (cost > cap || layers.least_bytes() > limit) {
        return;
      }
      costs.push_back(layers.bytes() <= limit ? cost : kImpossible);
    }
  };
  return {profile.layer_count(), candidate.topology.chunks(), price,
          joined_layers(profile, candidate), 3 * even_share};
}

std::vector<int> leanest_cut(const Profile& profile, const Candidate& candidate) {
  if (!candidate.balance.empty()) {
    return candidate.balance;
  }
  const CostModel cost_model(profile, candidate);
  const auto price = [&](int chunk, int first, double cap, std::vector<double>& costs) {
    ChunkCost layers = cost_model.empty_chunk(chunk, first);
    const double limit = std::max(limit_of(candidate, chunk), 1.0);
    for (int layer = first; layer < profile.layer_count() && layers.least_bytes() / limit <= cap;
         ++layer) {
      layers.add_layer();
      costs.push_back(layers.bytes() / limit);
    }
  };
  const std::optional<Cut> cut = best_cut({profile.layer_count(), candidate.topology.chunks(),
                                           price, joined_layers(profile, candidate), 2});
  return cut ? cut->balance : std::vector<int>();
}

std::vector<CandidateCut> best_cuts(const Profile& profile, const Candidate& candidate) {
  const CostModel cost_model(profile, candidate);
  const CutProblem problem = time_problem(profile, candidate, cost_model);
  Ranking ranking(cost_model, problem.joined_to_previous);
  if (!candidate.balance.empty()) {
    ranking.consider(candidate.balance);
    return ranking.ranked();
  }

  if (const std::optional<Cut> cut = best_cut(problem)) {
    ranking.consider(cut->balance);
    const auto transfers = [&](int chunk, int first) {
      const ChunkCost layers = cost_model.empty_chunk(chunk, first);
      return layers.activation_transfer() + layers.gradient_transfer();
    };
    for (const double slack : {1.0, 1.05, 1.2, 1.6}) {
      ranking.consider(
          cheapest_cut(problem, slack * cut->bottleneck, transfers).value_or(cut->balance));
    }
  } else if (candidate.topology.chunks_per_stage > 1) {
    // A stage's chunks may fit together although one is over its share.
    ranking.consider(leanest_cut(profile, candidate));
  }
  ranking.consider_neighbours();
  return ranking.ranked();
}

std::vector<CandidateCut> best_cuts(const Profile& profile, std::span<const Candidate> candidates) {
  std::map<std::pair<int, int>, std::vector<CandidateCut>> by_size;
  for (int index = 0; index < std::ssize(candidates); ++index) {
    std::vector<CandidateCut> cuts = best_cuts(profile, candidates[index]);
    for (CandidateCut& cut : cuts) {
      cut.candidate = index;
    }
    const Topology& topology = candidates[index].topology;
    std::vector<CandidateCut>& kept =
        by_size[{topology.stages * topology.replicas, topology.replicas}];
    if (kept.empty() || (!cuts.empty() && score_of(cuts[0]) < kClearlyFaster * score_of(kept[0]))) {
      kept = std::move(cuts);
    }
  }
  std::vector<CandidateCut> best;
  double to_beat = kImpossible;
  for (const auto& [size, cuts] : by_size) {
    // More stages have to earn their devices, and replicas their copies of the weights.
    if (!cuts.empty() && score_of(cuts[0]) < kClearlyFaster * to_beat) {
      to_beat = score_of(cuts[0]);
      best.insert(best.end(), cuts.begin(), cuts.end());
    }
  }
  std::ranges::stable_sort(best, {}, score_of);
  return best;
}

std::vector<NamedCut> simple_cuts(const Profile& profile, const Candidate& candidate) {
  const int chunks = candidate.topology.chunks();
  const std::vector<bool> joined = joined_layers(profile, candidate);
  const auto evened = [&](std::vector<double> weights) {
    return best_cut(summing(std::move(weights), chunks, joined)).value_or(Cut()).balance;
  };

  std::vector<double> parameters;
  std::vector<double> forward;
  for (int layer = 0; layer < profile.layer_count(); ++layer) {
    parameters.push_back(static_cast<double>(profile.layers[layer].parameters));
    forward.push_back(profile.devices[candidate.devices.front().kind].layers[layer].forward);
  }
  std::vector<int> equal = equal_balance(profile.layer_count(), chunks);
  if (!keeps_together(equal, joined)) {
    equal = evened(std::vector<double>(profile.layers.size(), 1));
  }
  return {{"equal layers", equal},
          {"equal parameters", evened(parameters)},
          {"forward time", evened(forward)}};
}

}  // namespace millrace
