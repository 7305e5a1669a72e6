#pragma once

#include <millrace/plan.h>

#include <compare>
#include <cstdint>
#include <string>
#include <vector>

// The vocabulary of schedules. A model is cut into chunks; each belongs to a stage, and each stage
// has one worker.

namespace millrace {

/// The sender of inputs and targets, in place of a chunk.
inline constexpr int kCaller = -1;

enum class MessageKind : std::uint8_t {
  activation,
  gradient,
  target,
  tied_gradients,  ///< to the chunk that owns the tied weights
  tied_weights,    ///< from their owner, after its update
  squared_norm,    ///< of the gradients: partial sums go upstream, the total downstream
  gradient_sum,    ///< between the replicas of a stage, inside `Op::reduce`
};

/// Equal ids are received in the order in which they were sent.
struct MessageId {
  MessageKind kind{};
  int from = 0;
  int to = 0;
  std::int64_t batch = 0;
  int microbatch = 0;
  /// Of tied weights or their gradients: an index into `Topology::ties`.
  int tie = 0;

  auto operator<=>(const MessageId&) const = default;
};

/// One micro-batch in one chunk. Batches count from the last drain.
struct Work {
  int chunk = 0;
  std::int64_t batch = 0;
  int microbatch = 0;

  auto operator<=>(const Work&) const = default;
};

enum class Op : std::uint8_t {
  forward,           ///< keeps the activations
  backward,          ///< frees them
  backward_input,    ///< the half of `backward` that the previous chunk waits for
  backward_weights,  ///< the other half; frees the activations
  update,
  infer,         ///< forward in eval mode, keeping nothing
  exchange,      ///< sends `out` and receives `in`, as one group, with one other stage
  discard,       ///< drops `in`
  share_tied,    ///< hands the gradients of borrowed weights to their owners
  gather,        ///< adds those up, then passes the norm upstream
  clip,          ///< scales the gradients by the total norm
  adopt_tied,    ///< takes the owners' new weights
  reduce,        ///< adds up the gradients of all of a stage's chunks with its replicas
  pass_through,  ///< passes `in` on as `out`
  pass_norm,     ///< takes the squared norm of the earlier chunks, and passes it on with its own
  loss,          ///< of a forward pass whose target has come late
  forget,        ///< frees the activations of a forward pass whose target has not come
};

/// Except for an exchange, an action waits for and consumes `in`, and produces `out`. A message
/// for another stage leaves with a later exchange.
struct Action {
  Op op{};
  Work work{};
  std::vector<MessageId> in{};
  std::vector<MessageId> out{};
};

using Program = std::vector<Action>;

/// A program per stage: all that one push or drain sets off. A round never waits for a later one.
using Round = std::vector<Program>;

/// `borrower` uses weights that belong to the earlier chunk `owner`.
struct Tie {
  int owner = 0;
  int borrower = 0;

  auto operator<=>(const Tie&) const = default;
};

/// All that a schedule knows of a pipeline.
struct Topology {
  int stages = 1;
  int chunks_per_stage = 1;
  std::vector<Tie> ties{};
  bool clips = false;
  /// See OnlineRule.
  int delay_per_stage = 0;
  int replicas = 1;
  /// See Options.
  int max_unlabelled = 0;
  /// See Plan.
  bool v_shaped = false;

  [[nodiscard]] int chunks() const { return stages * chunks_per_stage; }
  [[nodiscard]] int stage_of(int chunk) const { return stage_of_chunk(chunk, stages, v_shaped); }
  [[nodiscard]] std::vector<int> chunks_of(int stage) const {
    std::vector<int> own;
    for (int first = 0; first < chunks(); first += stages) {
      own.push_back(first + stage_of(first + stage));
    }
    return own;
  }
  [[nodiscard]] bool is_last(int chunk) const { return chunk == chunks() - 1; }
  /// Whether the message needs an exchange.
  [[nodiscard]] bool crosses(const MessageId& id) const {
    return id.from != kCaller && stage_of(id.from) != stage_of(id.to);
  }
};

/// The input of `work`; chunk 0 gets it from the caller.
MessageId activation_for(const Work& work);
/// Only the last chunk gets one.
MessageId target_for(const Work& work);
/// The gradient of the output of `work`.
MessageId gradient_for(const Work& work);

/// What a worker sends inside `Op::reduce`.
inline MessageId gradient_sum_from(int worker) { return {MessageKind::gradient_sum, worker}; }

/// `op` is `forward` or `infer`.
Action forward_action(const Topology& topology, const Work& work, Op op = Op::forward);
/// `op` is `backward` or `backward_input`.
Action backward_action(const Topology& topology, const Work& work, Op op = Op::backward);

/// `op` is `forward`, `backward_input` or `backward_weights`.
Action split_pass(const Topology& topology, const Work& work, Op op);

/// Adds both ends of one exchange between two stages, unless it would be empty.
void add_exchange(Round& round, int stage, int peer, const std::vector<MessageId>& sent,
                  const std::vector<MessageId>& received);

/// Runs `next` after `round`, on each stage.
void append(Round& round, const Round& next);

/// Whether nothing but exchanges comes between a forward pass and its backward pass.
bool is_followed_by_its_backward(const Program& program, std::size_t position);

const char* name_of(Op op);
const char* name_of(MessageKind kind);
std::string describe(const MessageId& id);
std::string describe(const Action& action);

}  // namespace millrace
