#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <vector>

#include "runtime/comm/message.h"
#include "runtime/stage/chunk_state.h"
#include "runtime/stage/gradients.h"
#include "runtime/stage/updater.h"
#include "runtime/stage/weight_stash.h"

namespace millrace {

/// Whether "online" predicts an update by running the optimizer on part of its gradient.
bool takes_trial_steps(const Options& options);

/// All that happens to one chunk's gradients after the backward pass: summing, tied weights,
/// clipping and the update. It also decides which version of the weights a micro-batch runs on.
class StageOptimizer {
 public:
  struct DueUpdate {
    std::int64_t step = 0;
    /// With groups, the factor on their rates.
    double lr = 0;
    std::vector<Optimizer> groups{};
  };

  StageOptimizer(const ChunkSpec& spec, const ChunkState& state, at::Device device);

  /// Starts from the weights as they are now, with no update pending.
  void restart();

  /// Frees the versions and the update's graph. Call `restart` before the next batch.
  void release();

  WeightStash& stash() { return stash_; }
  Gradients& sums() { return gradients_; }
  Updater& updater() { return updater_; }

  /// Announces a batch's update, before its passes. `microbatches` is the count that the schedule's
  /// delays go by.
  void expect_update(std::int64_t batch, DueUpdate update, int microbatches);

  /// The weights for a micro-batch of that batch that starts now.
  WeightStash::Version version_for(std::int64_t batch);

  /// Notes that a micro-batch with this share of its batch's loss has run backward.
  void count(double share);

  // `parameters` are indices into the ChunkState.
  void add(std::span<const int> parameters, Tensors gradients);
  Tensors take_gradients(std::span<const int> parameters) { return gradients_.remove(parameters); }

  [[nodiscard]] const Tensors& gradients() const { return gradients_.sums(); }
  void drop_gradients() { gradients_.remove_all(); }

  /// The squared norm of the whole model's gradient, as the latest `clip` knew it.
  [[nodiscard]] const at::Tensor& whole_squared_norm() const { return clipped_squared_norm_; }
  [[nodiscard]] std::int64_t step_of(std::int64_t batch) const { return due_.at(batch).step; }

  /// Until `release`, an update of exactly these parameters comes from a CUDA graph, if the
  /// optimizer allows that.
  void capture_update(Stream& stream, std::span<const int> parameters);
  [[nodiscard]] std::int64_t replayed_updates() const { return replayed_updates_; }

  // Each carries out the Op of its name: it takes the action's `in`, and returns its `out`.
  Messages share_tied(const Action& action);
  Messages gather(const Action& action, Messages in);
  Messages clip(const Action& action, const Messages& in);
  Messages pass_norm(const Action& action, const Messages& in);
  Messages update(const Action& action);
  void adopt_tied(const Action& action, const Messages& in);

 private:
  [[nodiscard]] OnlineRule rule() const;
  void step(const Tensors& gradients, const DueUpdate& update);
  /// Predicts the next update from the part of its gradient that has been summed.
  void take_trial_step();
  /// A version's weights at their indices, and undefined tensors between them.
  [[nodiscard]] Tensors by_parameter(const Tensors& version) const;
  /// The indices of the tied weights that a message is about.
  [[nodiscard]] std::vector<int> parameters_in(const MessageId& id) const;

  const ChunkSpec& spec_;
  const ChunkState& state_;
  Gradients gradients_;
  Updater updater_;
  bool takes_trial_steps_;
  /// How much of the next update's batch has run backward.
  struct {
    double share = 0;
    int microbatches = 0;
    /// The value of `microbatches` at the latest trial step.
    int at_trial_step = 0;
  } summed_;
  WeightStash stash_;
  /// The indices of the stash's weights.
  std::vector<int> versioned_;
  /// By batch.
  std::map<std::int64_t, DueUpdate> due_;
  /// The squared norm of this and all later chunks' gradients, between `gather` and `clip`.
  at::Tensor squared_norm_;
  at::Tensor clipped_squared_norm_;

  // Only under an asynchronous schedule.
  /// The indices of the trainable weights that it borrows, and for each the updates to come.
  std::vector<int> borrowed_;
  std::vector<int> pending_in_owners_;
  /// This chunk's squared norms, by batch, until `pass_norm`.
  std::map<std::int64_t, at::Tensor> own_squared_norms_;
  /// The earlier chunks' squared norm, for the latest batch that all of them have applied.
  at::Tensor upstream_squared_norm_;

  // A graph of the update, and the memory that it reads.
  std::unique_ptr<Graph> update_graph_;
  Tensors graph_gradients_;
  at::Tensor graph_lr_;
  std::atomic<std::int64_t> replayed_updates_ = 0;
};

}  // namespace millrace
