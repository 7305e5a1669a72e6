#include "partition/solve/strategies.h"

#include "partition/solve/solver.h"
#include "runtime/schedule/cut.h"

namespace millrace {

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
