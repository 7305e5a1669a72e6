#include "runtime/schedule/action.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

namespace millrace {

MessageId activation_for(const Work& work) {
  return {MessageKind::activation, work.chunk - 1, work.chunk, work.batch, work.microbatch};
}

MessageId target_for(const Work& work) {
  return {MessageKind::target, kCaller, work.chunk, work.batch, work.microbatch};
}

MessageId gradient_for(const Work& work) {
  return {MessageKind::gradient, work.chunk + 1, work.chunk, work.batch, work.microbatch};
}

Action forward_action(const Topology& topology, const Work& work, Op op) {
  Action action{.op = op, .work = work, .in = {activation_for(work)}};
  if (topology.is_last(work.chunk)) {
    action.in.push_back(target_for(work));
  } else {
    action.out.push_back(activation_for({work.chunk + 1, work.batch, work.microbatch}));
  }
  return action;
}

Action backward_action(const Topology& topology, const Work& work, Op op) {
  Action action{.op = op, .work = work};
  if (!topology.is_last(work.chunk)) {
    action.in.push_back(gradient_for(work));
  }
  if (work.chunk > 0) {
    action.out.push_back(gradient_for({work.chunk - 1, work.batch, work.microbatch}));
  }
  return action;
}

Action split_pass(const Topology& topology, const Work& work, Op op) {
  if (op == Op::backward_weights) {
    return {.op = op, .work = work};
  }
  return op == Op::forward ? forward_action(topology, work) : backward_action(topology, work, op);
}

void add_exchange(Round& round, int stage, int peer, const std::vector<MessageId>& sent,
                  const std::vector<MessageId>& received) {
  if (!sent.empty() || !received.empty()) {
    round[stage].push_back({.op = Op::exchange, .in = received, .out = sent});
    round[peer].push_back({.op = Op::exchange, .in = sent, .out = received});
  }
}

void append(Round& round, const Round& next) {
  round.resize(next.size());
  for (std::size_t stage = 0; stage < next.size(); ++stage) {
    round[stage].insert(round[stage].end(), next[stage].begin(), next[stage].end());
  }
}

bool is_followed_by_its_backward(const Program& program, std::size_t position) {
  const auto next =
      std::find_if(program.begin() + static_cast<std::ptrdiff_t>(position) + 1, program.end(),
                   [](const Action& a) { return a.op != Op::exchange; });
  return next != program.end() && next->work == program[position].work &&
         (next->op == Op::backward || next->op == Op::backward_input);
}

const char* name_of(Op op) {
  constexpr std::array kNames{"forward",    "backward",     "backward_input", "backward_weights",
                              "update",     "infer",        "exchange",       "discard",
                              "share_tied", "gather",       "clip",           "adopt_tied",
                              "reduce",     "pass_through", "pass_norm",      "loss",
                              "forget"};
  return kNames.at(static_cast<std::size_t>(op));
}

const char* name_of(MessageKind kind) {
  constexpr std::array kNames{"activation",   "gradient",     "target",      "tied gradients",
                              "tied weights", "squared norm", "gradient sum"};
  return kNames.at(static_cast<std::size_t>(kind));
}

std::string describe(const MessageId& id) {
  return fmt::format("{} {}.{} from chunk {} to {}", name_of(id.kind), id.batch, id.microbatch,
                     id.from, id.to);
}

std::string describe(const Action& action) {
  if (action.op != Op::exchange) {
    return fmt::format("{} {}.{} in chunk {}", name_of(action.op), action.work.batch,
                       action.work.microbatch, action.work.chunk);
  }
  std::string text = "exchange";
  for (const MessageId& id : action.out) {
    text += fmt::format(" (send {})", describe(id));
  }
  for (const MessageId& id : action.in) {
    text += fmt::format(" (receive {})", describe(id));
  }
  return text;
}

}  // namespace millrace
