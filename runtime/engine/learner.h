#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "runtime/engine/blueprint.h"
#include "runtime/engine/chunk_state.h"
#include "runtime/engine/gradients.h"
#include "runtime/engine/job.h"
#include "runtime/engine/versions.h"
#include "runtime/optim/updater.h"

namespace millrace {

using Messages = std::vector<Message>;

/// What happens to one chunk's gradients after the backward pass: summing, tied weights, clipping
/// and the update. The functions named after an Op take its `in` and give its `out`.
class Learner {
 public:
  Learner(const Blueprint& blueprint, int chunk, const ChunkState& state, at::Device memory);

  /// Starts a stream from the weights as they are now.
  void restart();
  /// Frees what outlives a stream for the graphs' sake. A restart must come before the next batch.
  void drop_graphs();
  Versions& versions() { return versions_; }
  Updater& updater() { return updater_; }

  /// The learning rate for a training batch's gradient.
  [[nodiscard]] double rate_for(const Job& job) const;

  void add(std::span<const int> parameters, Tensors gradients);
  Tensors take_gradients(std::span<const int> parameters) { return gradients_.remove(parameters); }
  void drop_gradients() { gradients_.remove_all(); }

  /// Until `drop_graphs`, an update of just these parameters comes from a graph, if the optimizer
  /// allows that.
  void capture_update(Stream& stream, std::span<const int> parameters);
  [[nodiscard]] std::int64_t replayed_updates() const { return replayed_updates_; }

  Messages share_tied(const Action& action);
  Messages gather(const Action& action, Messages in);
  Messages clip(const Action& action, const Messages& in);
  Messages update(const Action& action, double lr);
  void adopt_tied(const Action& action, const Messages& in);

 private:
  void step(const Tensors& gradients, double lr);
  /// The parameters that a message about tied weights lists.
  [[nodiscard]] std::vector<int> parameters_in(const MessageId& id) const;

  const Blueprint& blueprint_;
  int chunk_;
  const ChunkState& state_;
  at::Device memory_;
  Gradients gradients_;
  Updater updater_;
  Versions versions_;
  double ramp_steps_ = 0;
  /// Of this chunk and all later ones, between `gather` and `clip`.
  at::Tensor squared_norm_;

  // A graph of the update, and the memory that it reads.
  std::unique_ptr<Graph> update_graph_;
  Tensors graph_gradients_;
  at::Tensor graph_lr_;
  std::atomic<std::int64_t> replayed_updates_ = 0;
};

}  // namespace millrace
