#include "runtime/schedule/flush.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "runtime/schedule/simulator.h"

namespace millrace {
namespace {

/// The actions of one chunk between its last backward pass and its next batch.
struct Ending {
  Action share{Op::share_tied};
  Action gather{Op::gather};
  Action clip{Op::clip};
  Action update{Op::update};
  Action adopt{Op::adopt_tied};
};

void connect(Action& sender, Action& receiver, const MessageId& id) {
  sender.out.push_back(id);
  receiver.in.push_back(id);
}

/// The messages that two stages have for each other at one moment.
struct Crossing {
  std::vector<MessageId> from_low;
  std::vector<MessageId> from_high;
};

}  // namespace

Round flush(Passes passes, const Topology& topology, std::int64_t batch, int microbatches) {
  Round round;
  for (int stage = 0; stage < topology.stages; ++stage) {
    round.push_back(passes(topology, stage, batch, microbatches));
  }

  // No exchange may straddle the reduction, where a stage also waits for its replicas.
  Round reduced(topology.stages);
  if (topology.replicas > 1) {
    reduced = with_exchanges(topology, std::exchange(round, Round(topology.stages)));
    for (int stage = 0; stage < topology.stages; ++stage) {
      reduced[stage].push_back({.op = Op::reduce, .work = {stage, batch}});
    }
  }

  const int chunks = topology.chunks();
  std::vector<Ending> endings(chunks);
  for (int tie = 0; tie < std::ssize(topology.ties); ++tie) {
    const auto [owner, borrower] = topology.ties[tie];
    connect(endings[borrower].share, endings[owner].gather,
            {MessageKind::tied_gradients, borrower, owner, batch, 0, tie});
    connect(endings[owner].update, endings[borrower].adopt,
            {MessageKind::tied_weights, owner, borrower, batch, 0, tie});
  }
  // The norm follows the links that exist anyway, and in the direction in which chunks finish.
  for (int chunk = 1; topology.clips && chunk < chunks; ++chunk) {
    connect(endings[chunk].gather, endings[chunk - 1].gather,
            {MessageKind::squared_norm, chunk, chunk - 1, batch});
    connect(endings[chunk - 1].clip, endings[chunk].clip,
            {MessageKind::squared_norm, chunk - 1, chunk, batch});
  }

  const auto add = [&](int chunk, Action& action, bool even_if_alone) {
    if (even_if_alone || !action.in.empty() || !action.out.empty()) {
      action.work = {chunk, batch};
      round[topology.stage_of(chunk)].push_back(std::move(action));
    }
  };
  for (int chunk = chunks - 1; chunk >= 0; --chunk) {
    add(chunk, endings[chunk].share, false);
    add(chunk, endings[chunk].gather, topology.clips);
  }
  for (int chunk = 0; chunk < chunks; ++chunk) {
    add(chunk, endings[chunk].clip, topology.clips);
  }
  for (int chunk = 0; chunk < chunks; ++chunk) {
    add(chunk, endings[chunk].update, true);
    add(chunk, endings[chunk].adopt, false);
  }
  append(reduced, with_exchanges(topology, round));
  return reduced;
}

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
