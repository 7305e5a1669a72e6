// `pipedream` and `online`: in tick i a stage runs micro-batch i forward, then micro-batch
// i - delay backward, and updates if that ends a batch. With 3 stages, a delay of 1 per stage and
// batches of 3 micro-batches:
//
//   stage 0   F0 F1 F2 B0 F3 B1 F4 B2 U  F5 B3
//   stage 1   F0 F1 B0 F2 B1 F3 B2 U  F4 B3 F5
//   stage 2   F0 B0 F1 B1 F2 B2 U  F3 B3 F4 B4
//
// They differ in that delay, and in the weights that the executor gives to a micro-batch.
//
// What tied weights and clipping need goes from neighbour to neighbour. An exchange between distant
// stages would make the earlier one wait until the later one has come to the same tick.

#include "runtime/schedule/async_round.h"
#include "runtime/schedule/schedule.h"

namespace millrace {
namespace {

using Delay = decltype(Schedule::delay);

int pipedream_delay(const Topology& topology, int stage, int /*microbatches*/) {
  return topology.stages - 1 - stage;
}

int online_delay(const Topology& topology, int stage, int microbatches) {
  return online_delay_per_stage(topology, microbatches) * (topology.stages - 1 - stage);
}

/// Builds the round of some consecutive ticks.
class DelayedRound {
 public:
  DelayedRound(const Topology& topology, const History& history, Delay delay)
      : topology_(topology), history_(history), delay_(delay), round_(topology.stages) {}

  [[nodiscard]] int delay_of(int stage) const {
    return delay_(topology_, stage, history_.first_microbatches());
  }

  void add_ticks(std::int64_t first, std::int64_t end) {
    for (now_ = first; now_ < end; ++now_) {
      add_tick(round_, topology_, history_.at(now_),
               {[this](int stage) { return made_for_previous(stage); },
                [this](int stage, Program& program) { learn(stage, program); }});
      pass_news_downstream();
    }
  }

  void forget(std::int64_t batch) {
    for (int stage = 0; stage < topology_.stages; ++stage) {
      round_[stage].push_back({.op = Op::forget, .work = {stage, batch}});
    }
  }

  Round finish() { return std::move(round_); }

 private:
  /// The tick whose backward pass the stage runs now.
  [[nodiscard]] Tick due_in(int stage) const { return history_.at(now_ - delay_of(stage)); }

  [[nodiscard]] std::vector<MessageId> made_for_previous(int stage) const {
    const Tick tick = history_.at(now_ - 1 - delay_of(stage));
    std::vector<MessageId> ids;
    if (tick.has_target) {
      ids.push_back(gradient_for({stage - 1, tick.batch, tick.microbatch}));
    }
    for (int tie = 0; tick.ends_batch && tie < std::ssize(topology_.ties); ++tie) {
      if (topology_.ties[tie].owner < stage && stage <= topology_.ties[tie].borrower) {
        ids.push_back({MessageKind::tied_gradients, stage, stage - 1, tick.batch, 0, tie});
      }
    }
    if (tick.ends_batch && topology_.clips) {
      ids.push_back({MessageKind::squared_norm, stage, stage - 1, tick.batch});
    }
    return ids;
  }

  void learn(int stage, Program& program) const {
    const Tick tick = due_in(stage);
    const Work work{stage, tick.batch, tick.microbatch};
    if (tick.has_target && !tick.has_input && topology_.is_last(stage)) {
      program.push_back({.op = Op::loss, .work = work, .in = {target_for(work)}});
    }
    if (tick.has_target) {
      program.push_back(backward_action(topology_, work));
    }
    if (tick.ends_batch) {
      end_batch({stage, tick.batch}, program);
    }
  }

  void end_batch(const Work& work, Program& program) const {
    const auto [stage, batch, microbatch] = work;
    if (topology_.replicas > 1) {
      program.push_back({.op = Op::reduce, .work = work});
    }
    Action gather{.op = Op::gather, .work = work};
    Action update{.op = Op::update, .work = work};
    for (int tie = 0; tie < std::ssize(topology_.ties); ++tie) {
      const auto [owner, borrower] = topology_.ties[tie];
      const MessageId in{MessageKind::tied_gradients, stage + 1, stage, batch, 0, tie};
      const MessageId out{MessageKind::tied_gradients, stage, stage - 1, batch, 0, tie};
      if (stage == borrower) {
        program.push_back({.op = Op::share_tied, .work = work, .out = {out}});
      } else if (stage == owner) {
        gather.in.push_back(in);
        update.out.push_back({MessageKind::tied_weights, stage, stage + 1, batch, 0, tie});
      } else if (owner < stage && stage < borrower) {
        program.push_back({.op = Op::pass_through, .work = work, .in = {in}, .out = {out}});
      }
    }
    if (topology_.clips && !topology_.is_last(stage)) {
      gather.in.push_back({MessageKind::squared_norm, stage + 1, stage, batch});
    }
    if (topology_.clips && stage > 0) {
      gather.out.push_back({MessageKind::squared_norm, stage, stage - 1, batch});
    }
    if (topology_.clips || !gather.in.empty()) {
      program.push_back(std::move(gather));
    }
    if (topology_.clips) {
      program.push_back({.op = Op::clip, .work = work});
    }
    program.push_back(std::move(update));
  }

  /// An owner's new weights, and the norms of the batch that the first stage has just applied. They
  /// hold nobody up: the next activation comes the same way, and later.
  void pass_news_downstream() {
    for (int stage = 0; stage < topology_.stages; ++stage) {
      std::vector<MessageId> news;
      for (int tie = 0; tie < std::ssize(topology_.ties); ++tie) {
        pass_tied_weights(stage, tie, news);
      }
      if (const Tick tick = due_in(0); tick.ends_batch && topology_.clips) {
        Action& pass = round_[stage].emplace_back(Action{Op::pass_norm, {stage, tick.batch}});
        if (stage > 0) {
          pass.in = {{MessageKind::squared_norm, stage - 1, stage, tick.batch}};
        }
        if (!topology_.is_last(stage)) {
          pass.out = {{MessageKind::squared_norm, stage, stage + 1, tick.batch}};
          news.push_back(pass.out.front());
        }
      }
      add_exchange(round_, stage, stage + 1, news, {});
    }
  }

  void pass_tied_weights(int stage, int tie, std::vector<MessageId>& news) {
    const auto [owner, borrower] = topology_.ties[tie];
    const Tick tick = due_in(owner);
    if (!tick.ends_batch || stage < owner || stage > borrower) {
      return;
    }
    const Work work{stage, tick.batch};
    const MessageId in{MessageKind::tied_weights, stage - 1, stage, tick.batch, 0, tie};
    const MessageId out{MessageKind::tied_weights, stage, stage + 1, tick.batch, 0, tie};
    if (stage == borrower) {
      round_[stage].push_back({.op = Op::adopt_tied, .work = work, .in = {in}});
      return;
    }
    if (stage > owner) {
      round_[stage].push_back({.op = Op::pass_through, .work = work, .in = {in}, .out = {out}});
    }
    news.push_back(out);
  }

  const Topology& topology_;
  const History& history_;
  Delay delay_;
  Round round_;
  std::int64_t now_ = 0;
};

template <Delay delay>
Round delayed_train(const Topology& topology, const History& history) {
  DelayedRound round(topology, history, delay);
  if (const std::optional<std::int64_t> expired = history.expired()) {
    round.forget(*expired);
  }
  round.add_ticks(history.first_tick(), history.end_tick());
  return round.finish();
}

template <Delay delay>
Round delayed_drain(const Topology& topology, const History& history) {
  DelayedRound round(topology, history, delay);
  round.add_ticks(history.end_tick(), history.end_tick() + round.delay_of(0));
  for (const std::int64_t batch : history.unlabelled()) {
    round.forget(batch);
  }
  return round.finish();
}

template <Delay delay>
constexpr Schedule delayed_schedule(std::string_view name, bool accumulates) {
  return {
      .name = name,
      .exact = false,
      .accumulates = accumulates,
      .train = delayed_train<delay>,
      .drain = delayed_drain<delay>,
      .activations =
          [](const Topology& topology, int stage, int microbatches) {
            return delay(topology, stage, microbatches) + 1 + topology.max_unlabelled;
          },
      .delay = delay,
  };
}

}  // namespace

int online_delay_per_stage(const Topology& topology, int microbatches) {
  if (topology.delay_per_stage > 0) {
    return topology.delay_per_stage;
  }
  // The second tick hides transfers and jitter, and is taken where no gradient gets older than one
  // update for it. A short pipeline has less jitter to hide, and keeps its accuracy instead. A
  // batch with a late label has two ticks anyway.
  constexpr int kShortPipeline = 4;
  const bool has_room = topology.stages > kShortPipeline && microbatches >= 2 * topology.stages;
  return has_room || topology.max_unlabelled > 0 ? 2 : 1;
}

constinit const Schedule kPipeDream =
    delayed_schedule<pipedream_delay>("pipedream", /*accumulates=*/false);
constinit const Schedule kOnline = delayed_schedule<online_delay>("online", /*accumulates=*/true);

}  // namespace millrace
