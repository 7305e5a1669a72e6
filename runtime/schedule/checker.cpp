#include "runtime/schedule/checker.h"

#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <map>
#include <set>
#include <stdexcept>
#include <tuple>
#include <utility>

namespace millrace {
namespace {

struct Violation : std::runtime_error {
  using runtime_error::runtime_error;
};

void require(bool holds, const Action& action, std::string_view otherwise) {
  if (!holds) {
    throw Violation(fmt::format("{}: {}", describe(action), otherwise));
  }
}

bool remove_one(std::multiset<MessageId>& messages, const MessageId& id) {
  return !messages.extract(id).empty();
}

/// Plays one replica's rounds, as far as it is told to.
class Checker {
 public:
  Checker(const Schedule& schedule, const Topology& topology)
      : schedule_(schedule),
        topology_(topology),
        held_(topology.stages),
        updates_(topology.chunks()) {}

  void begin(Call::Kind kind, const ReplicaProgram& replica_program) {
    round_ = replica_program.round.get();
    next_.assign(topology_.stages, 0);
    const bool trains = kind != Call::Kind::infer && kind != Call::Kind::drain;
    const std::int64_t batch = trains ? replica_program.history.batch() : 0;
    if (trains) {
      microbatches_ =
          schedule_.exact ? replica_program.count : replica_program.history.first_microbatches();
    }
    for (int microbatch = 0; microbatch < replica_program.count; ++microbatch) {
      if (kind != Call::Kind::label) {
        arrived_.insert(activation_for({0, batch, microbatch}));
      }
      arrived_.insert(target_for({topology_.chunks() - 1, batch, microbatch}));
    }
    for (int chunk = 0; trains && kind != Call::Kind::unlabelled && chunk < topology_.chunks();
         ++chunk) {
      backwards_due_[{chunk, batch}] = replica_program.count;
      if (const auto held = held_[topology_.stage_of(chunk)].find({chunk, batch});
          kind == Call::Kind::label && held != held_[topology_.stage_of(chunk)].end()) {
        held->second.updates_before = updates_[chunk];
      }
    }
  }

  /// Both ends must have nothing but their own work left before it.
  void exchange(int stage, const Action& action) {
    const int peer = peer_of(stage, action);
    const Action* own = advance(stage);
    const Action* other = advance(peer);
    require(own == &action && other != nullptr && other->op == Op::exchange &&
                other->in == action.out && other->out == action.in,
            action, "deadlock");
    send(action);
    send(*other);
    ++next_[stage];
    ++next_[peer];
  }

  void reduce(int stage, const Action& action) {
    const Action* own = advance(stage);
    require(own != nullptr && own->op == Op::reduce, action, "deadlock");
    require(
        std::ranges::none_of(held_[stage],
                             [&](const auto& held) { return held.first.batch == own->work.batch; }),
        action, "comes before a backward pass");
    ++next_[stage];
  }

  void end(bool leaves_nothing) {
    for (int stage = 0; stage < topology_.stages; ++stage) {
      if (const Action* stuck = advance(stage)) {
        if (stuck->op == Op::exchange) {
          std::ignore = peer_of(stage, *stuck);
        }
        require(false, *stuck, "deadlock");
      }
    }
    for (const MessageId& id : arrived_) {
      if (id.from == kCaller) {
        throw Violation(describe(id) + " has to wait for a later round");
      }
    }
    if (leaves_nothing) {
      require_nothing_left();
    }
  }

 private:
  struct Held {
    int updates_before = 0;
    bool input_half_done = false;
  };

  /// Runs the stage up to its next transfer, and gives that; null at the end of the round.
  const Action* advance(int stage) {
    const Program& program = (*round_)[stage];
    for (std::size_t& next = next_[stage]; next < program.size(); ++next) {
      if (is_transfer(program[next])) {
        return &program[next];
      }
      compute(stage, program[next]);
    }
    return nullptr;
  }

  [[nodiscard]] int peer_of(int stage, const Action& exchange) const {
    std::set<std::pair<int, int>> ends;
    for (const MessageId& id : exchange.out) {
      ends.emplace(topology_.stage_of(id.from), topology_.stage_of(id.to));
    }
    for (const MessageId& id : exchange.in) {
      ends.emplace(topology_.stage_of(id.to), topology_.stage_of(id.from));
    }
    require(ends.size() == 1 && ends.begin()->first == stage && ends.begin()->second != stage,
            exchange, "is not between its stage and one other");
    return ends.begin()->second;
  }

  void send(const Action& exchange) {
    for (const MessageId& id : exchange.out) {
      require(remove_one(unsent_, id), exchange, "sends what has not been made");
      arrived_.insert(id);
    }
  }

  void compute(int stage, const Action& action) {
    const int chunk = action.work.chunk;
    require(topology_.stage_of(chunk) == stage, action, "is on the wrong stage");
    for (const MessageId& id : action.in) {
      require(id.to == chunk && remove_one(arrived_, id), action, "needs what has not arrived");
    }
    for (const MessageId& id : action.out) {
      require(id.from == chunk, action, "makes another chunk's message");
      (topology_.crosses(id) ? unsent_ : arrived_).insert(id);
    }

    std::map<Work, Held>& held = held_[stage];
    if (action.op == Op::forward) {
      require(held.emplace(action.work, Held{updates_[chunk]}).second, action, "runs twice");
      require(std::ssize(held) <= schedule_.activations(topology_, stage, microbatches_), action,
              "holds more activations than stated");
    } else if (action.op == Op::backward || action.op == Op::backward_input ||
               action.op == Op::backward_weights) {
      backward(stage, action);
    } else if (action.op == Op::forget) {
      require(held.erase(action.work) == 1, action, "has no activations");
    } else if (action.op == Op::update) {
      const auto due = backwards_due_.extract({chunk, action.work.batch});
      require(due && due.mapped() == 0, action, "does not follow all of its backward passes");
      ++updates_[chunk];
    }
  }

  void backward(int stage, const Action& action) {
    const Work& work = action.work;
    const auto found = held_[stage].find(work);
    require(found != held_[stage].end(), action, "has no activations");
    Held& held = found->second;
    require(held.input_half_done == (action.op == Op::backward_weights), action,
            "is out of order with its other half");
    require(updates_[work.chunk] - held.updates_before <=
                schedule_.delay(topology_, stage, microbatches_),
            action, "is delayed more than stated");
    if (action.op == Op::backward_input) {
      held.input_half_done = true;
    } else {
      held_[stage].erase(found);
      --backwards_due_[{work.chunk, work.batch}];
    }
  }

  void require_nothing_left() const {
    for (const auto* messages : {&unsent_, &arrived_}) {
      if (!messages->empty()) {
        throw Violation(describe(*messages->begin()) + " is left behind");
      }
    }
    if (!backwards_due_.empty()) {
      require(false, {.op = Op::update, .work = backwards_due_.begin()->first}, "is missing");
    }
    for (const std::map<Work, Held>& held : held_) {
      if (!held.empty()) {
        require(false, {.op = Op::forward, .work = held.begin()->first}, "is left behind");
      }
    }
  }

  const Schedule& schedule_;
  const Topology& topology_;
  const Round* round_ = nullptr;
  /// By stage.
  std::vector<std::size_t> next_;
  int microbatches_ = 1;
  std::multiset<MessageId> unsent_;
  std::multiset<MessageId> arrived_;
  std::vector<std::map<Work, Held>> held_;
  /// By chunk and batch, until its update.
  std::map<Work, int> backwards_due_;
  std::vector<int> updates_;
};

void play(const StepProgram& step_program, Call::Kind kind, bool leaves_nothing,
          std::deque<Checker>& replicas) {
  for (std::size_t replica = 0; replica < replicas.size(); ++replica) {
    replicas[replica].begin(kind, step_program.replica_programs[replica]);
  }
  for (const auto& [replica, stage, action] : step_program.transfers) {
    if (action->op == Op::exchange) {
      replicas[replica].exchange(stage, *action);
      continue;
    }
    for (Checker& each : replicas) {
      each.reduce(stage, *action);
    }
  }
  for (Checker& each : replicas) {
    each.end(leaves_nothing);
  }
}

}  // namespace

std::optional<std::string> check(const Schedule& schedule, const Topology& topology,
                                 std::span<const Call> calls) {
  std::deque<Checker> replicas;
  for (int replica = 0; replica < topology.replicas; ++replica) {
    replicas.emplace_back(schedule, topology);
  }
  std::vector<Call> all(calls.begin(), calls.end());
  all.push_back({Call::Kind::drain});
  try {
    std::optional<StepProgram> previous;
    for (const Call& call : all) {
      StepProgram step_program =
          step_program_of(schedule, topology, call, previous ? &*previous : nullptr);
      step_program.transfers = order_transfers(topology, step_program.replica_programs);
      play(step_program, call.kind, schedule.exact || call.kind == Call::Kind::drain, replicas);
      if (call.kind != Call::Kind::infer) {
        previous = std::move(step_program);
      }
    }
  } catch (const Violation& violation) {
    return violation.what();
  }
  return std::nullopt;
}

}  // namespace millrace
