#include "runtime/schedule/step_program.h"

#include <algorithm>
#include <map>
#include <utility>

#include "runtime/schedule/flush.h"

namespace millrace {
namespace {

/// Where one stage of one replica has got to.
struct Cursor {
  const Program* program = nullptr;
  std::size_t next = 0;
  double time = 0;

  /// Its next transfer, after all the work before that; null if there is none.
  const Action* transfer() {
    for (; next < program->size(); ++next) {
      if (is_transfer((*program)[next])) {
        return &(*program)[next];
      }
      time += typical_duration((*program)[next]);
    }
    return nullptr;
  }
};

/// Those that take part in a stage's next transfer; none unless all of them have come to it.
std::vector<Cursor*> ends_of(const Topology& topology, int replica, int stage,
                             std::vector<std::vector<Cursor>>& cursors) {
  Cursor& own = cursors[replica][stage];
  const Action* action = own.transfer();
  if (action == nullptr) {
    return {};
  }
  if (action->op == Op::exchange) {
    Cursor& peer = cursors[replica][peer_of(topology, *action)];
    const Action* other = peer.transfer();
    const bool matches = other != nullptr && &peer != &own && other->op == Op::exchange &&
                         other->in == action->out && other->out == action->in;
    return matches ? std::vector{&own, &peer} : std::vector<Cursor*>();
  }
  std::vector<Cursor*> ends;
  for (std::vector<Cursor>& stages : cursors) {
    const Action* other = stages[stage].transfer();
    if (replica != 0 || other == nullptr || other->op != Op::reduce) {
      return {};
    }
    ends.push_back(&stages[stage]);
  }
  return ends;
}

}  // namespace

int peer_of(const Topology& topology, const Action& exchange) {
  if (exchange.out.empty()) {
    return exchange.in.empty() ? 0 : topology.stage_of(std::max(exchange.in.front().from, 0));
  }
  return topology.stage_of(exchange.out.front().to);
}

StepProgram step_program_of(const Schedule& schedule, const Topology& topology, const Call& call,
                            const StepProgram* previous) {
  const auto round_of = [&](ReplicaProgram& replica_program) {
    if (call.kind == Call::Kind::infer) {
      return inference_round(topology, replica_program.count);
    }
    if (call.kind == Call::Kind::drain) {
      return schedule.drain(topology, std::exchange(replica_program.history, {}));
    }
    return schedule.train(topology, replica_program.history);
  };
  const int all = call.kind == Call::Kind::drain ? 0 : call.microbatches;
  const int busy = call.first_replica_only ? 1 : topology.replicas;
  StepProgram step_program;
  for (int replica = 0, first = 0; replica < topology.replicas; ++replica) {
    const int count = replica < busy ? all / busy + (replica < all % busy ? 1 : 0) : 0;
    ReplicaProgram replica_program{.round = nullptr, .first = first, .count = count};
    if (previous != nullptr) {
      replica_program.history = previous->replica_programs[replica].history;
    }
    if (call.kind != Call::Kind::infer && call.kind != Call::Kind::drain) {
      replica_program.history.add(topology, call, count);
    }
    const bool repeats = schedule.exact && call.kind != Call::Kind::drain && replica > 0 &&
                         step_program.replica_programs.back().count == count;
    replica_program.round = repeats ? step_program.replica_programs.back().round
                                    : std::make_shared<const Round>(round_of(replica_program));
    step_program.replica_programs.push_back(std::move(replica_program));
    first += count;
  }
  return step_program;
}

std::vector<Transfer> order_transfers(const Topology& topology,
                                      std::span<const ReplicaProgram> replica_programs) {
  std::vector<std::vector<Cursor>> cursors;
  for (const ReplicaProgram& replica_program : replica_programs) {
    std::vector<Cursor>& stages = cursors.emplace_back();
    for (const Program& program : *replica_program.round) {
      stages.push_back({&program});
    }
  }

  // Equal times stay in order and no stage's time ever falls, so each keeps its own order.
  std::multimap<double, Transfer> timed;
  const auto advance = [&](int replica, int stage) {
    const std::vector<Cursor*> ends = ends_of(topology, replica, stage, cursors);
    if (ends.empty()) {
      return false;
    }
    const double time = std::ranges::max(ends, {}, &Cursor::time)->time;
    timed.emplace(time, Transfer{replica, stage, cursors[replica][stage].transfer()});
    for (Cursor* end : ends) {
      end->time = time;
      ++end->next;
    }
    return true;
  };
  for (bool progress = true; progress;) {
    progress = false;
    for (int replica = 0; replica < std::ssize(cursors); ++replica) {
      for (int stage = 0; stage < topology.stages; ++stage) {
        while (advance(replica, stage)) {
          progress = true;
        }
      }
    }
  }

  std::vector<Transfer> transfers;
  transfers.reserve(timed.size());
  for (const auto& [time, transfer] : timed) {
    transfers.push_back(transfer);
  }
  return transfers;
}

}  // namespace millrace
