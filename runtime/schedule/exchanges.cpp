#include "runtime/schedule/exchanges.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "runtime/schedule/simulator.h"

namespace millrace {
namespace {

/// The messages that two stages have for each other at one moment.
struct Crossing {
  std::vector<MessageId> from_low;
  std::vector<MessageId> from_high;
};

}  // namespace

Round with_exchanges(const Topology& topology, const Round& round) {
  const Timeline timeline = simulate(topology, round, {.action = typical_duration});

  std::map<std::tuple<double, int, int>, Crossing> crossings;
  for (int stage = 0; stage < topology.stages; ++stage) {
    for (std::size_t i = 0; i < round[stage].size(); ++i) {
      for (const MessageId& id : round[stage][i].out) {
        if (topology.crosses(id)) {
          const int peer = topology.stage_of(id.to);
          Crossing& crossing = crossings[{timeline.spans[stage][i].end, std::min(stage, peer),
                                          std::max(stage, peer)}];
          (stage < peer ? crossing.from_low : crossing.from_high).push_back(id);
        }
      }
    }
  }

  Round result(topology.stages);
  std::vector<std::size_t> next(topology.stages);
  const auto copy_started_before = [&](int stage, double time) {
    for (std::size_t& i = next[stage];
         i < round[stage].size() && timeline.spans[stage][i].start < time; ++i) {
      result[stage].push_back(round[stage][i]);
    }
  };
  for (const auto& [key, crossing] : crossings) {
    const auto [time, low, high] = key;
    copy_started_before(low, time);
    copy_started_before(high, time);
    add_exchange(result, low, high, crossing.from_low, crossing.from_high);
  }
  for (int stage = 0; stage < topology.stages; ++stage) {
    copy_started_before(stage, timeline.duration);
  }
  return result;
}

}  // namespace millrace
