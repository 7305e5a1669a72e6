// `partime` (Meloni et al., arXiv 2210.09147): a stage runs batch k forward, and at once sends
// back through that graph the gradient that the next stage made for batch k - 2.
//
//   stage 0   F0 -  F1 -  F2 B0 F3 B1
//   stage 1   F0 B0 F1 B1 F2 B2 F3 B3

#include <algorithm>

#include "runtime/schedule/async_round.h"
#include "runtime/schedule/schedule.h"

namespace millrace {
namespace {

constexpr std::int64_t kGradientAge = 2;

/// `k` may be the tick after the last batch.
Round partime_round(const Topology& topology, const History& history, std::int64_t k,
                    std::function<void(int stage, Program&)> learn) {
  const auto upstream = [k](int stage) {
    return k > 0 ? std::vector{gradient_for({stage - 1, k - 1})} : std::vector<MessageId>();
  };
  Round round(topology.stages);
  add_tick(round, topology, history.at(k), {upstream, std::move(learn)});
  return round;
}

Round train(const Topology& topology, const History& history) {
  const std::int64_t k = history.batch();
  return partime_round(topology, history, k, [&](int stage, Program& program) {
    Action backward = backward_action(topology, {stage, k});
    if (k < kGradientAge) {
      backward.in.clear();
    } else if (!topology.is_last(stage)) {
      backward.in = {gradient_for({stage, k - kGradientAge})};
    }
    program.push_back(std::move(backward));
    program.push_back({.op = Op::update, .work = {stage, k}});
  });
}

Round drain(const Topology& topology, const History& history) {
  const std::int64_t batches = history.batches();
  return partime_round(topology, history, batches, [&](int stage, Program& program) {
    if (topology.is_last(stage)) {
      return;
    }
    for (std::int64_t k = std::max<std::int64_t>(0, batches - kGradientAge); k < batches; ++k) {
      program.push_back({.op = Op::discard, .work = {stage, k}, .in = {gradient_for({stage, k})}});
    }
  });
}

}  // namespace

constinit const Schedule kPartime{
    .name = "partime",
    .exact = false,
    .accumulates = false,
    .train = train,
    .drain = drain,
    .activations = [](const Topology&, int, int) { return 1; },
};

}  // namespace millrace
