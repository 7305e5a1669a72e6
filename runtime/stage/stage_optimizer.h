#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <vector>

#include "runtime/engine/job.h"
#include "runtime/engine/pipeline_spec.h"
#include "runtime/stage/chunk_state.h"
#include "runtime/stage/gradients.h"
#include "runtime/stage/updater.h"
#include "runtime/stage/weight_stash.h"

namespace millrace {

using Messages = std::vector<Message>;

/// What happens to one chunk's gradients after the backward pass: summing, tied weights, clipping
/// and the update. The functions named after an Op take its `in` and give its `out`.
class StageOptimizer {
 public:
  StageOptimizer(const PipelineSpec& spec, int chunk, const ChunkState& state, at::Device memory);

  /// Starts a stream from the weights as they are now.
  void restart();
  /// Frees what outlives a stream for the graphs' sake. A restart must come before the next batch.
  void drop_graphs();
  WeightStash& versions() { return weight_stash_; }
  Updater& updater() { return updater_; }

  /// Before the passes of a job that will end in an update.
  void expect_update(const Job& job);
  /// The weights for a micro-batch that starts now.
  WeightStash::Version version_for(const Work& work);
  /// After the backward pass of a micro-batch that has this share of its batch's loss.
  void count(double share);

  void add(std::span<const int> parameters, Tensors gradients);
  Tensors take_gradients(std::span<const int> parameters) { return gradients_.remove(parameters); }
  [[nodiscard]] const Tensors& gradients() const { return gradients_.sums(); }
  /// As the latest `clip` knew it.
  [[nodiscard]] const at::Tensor& whole_squared_norm() const { return clipped_squared_norm_; }
  [[nodiscard]] std::int64_t step_of(std::int64_t batch) const { return due_.at(batch).step; }
  void drop_gradients() { gradients_.remove_all(); }

  /// Until `drop_graphs`, an update of just these parameters comes from a graph, if the optimizer
  /// allows that.
  void capture_update(Stream& stream, std::span<const int> parameters);
  [[nodiscard]] std::int64_t replayed_updates() const { return replayed_updates_; }

  Messages share_tied(const Action& action);
  Messages gather(const Action& action, Messages in);
  Messages clip(const Action& action, const Messages& in);
  Messages pass_norm(const Action& action, const Messages& in);
  Messages update(const Action& action);
  void adopt_tied(const Action& action, const Messages& in);

 private:
  [[nodiscard]] int stage() const { return spec_.topology.stage_of(chunk_); }
  [[nodiscard]] OnlineRule rule() const;
  void step(const Tensors& gradients, double lr);
  /// Predicts the next update from the part of its gradient that is there.
  void take_trial_step();
  /// The parameters that a message about tied weights lists.
  [[nodiscard]] std::vector<int> parameters_in(const MessageId& id) const;

  const PipelineSpec& spec_;
  int chunk_;
  const ChunkState& state_;
  at::Device memory_;
  Gradients gradients_;
  Updater updater_;
  bool takes_trial_steps_;
  /// How much of the next update's batch has run backward.
  struct {
    double share = 0;
    int microbatches = 0;
    /// Their count at the latest trial step.
    int at_trial_step = 0;
  } summed_;
  WeightStash weight_stash_;
  /// The indices of its weights.
  std::vector<int> versioned_;
  struct Due {
    std::int64_t step;
    double lr;
  };
  /// The updates to come, by batch.
  std::map<std::int64_t, Due> due_;
  /// Of this chunk and all later ones, between `gather` and `clip`.
  at::Tensor squared_norm_;
  // Under an asynchronous schedule.
  /// The indices of the trainable weights that it borrows, and for each the updates to come.
  std::vector<int> borrowed_;
  std::vector<int> pending_in_owners_;
  /// This chunk's own, by batch, until `pass_norm`.
  std::map<std::int64_t, at::Tensor> own_squared_norms_;
  /// Of the earlier chunks, for the latest batch that all of them have applied.
  at::Tensor upstream_squared_norm_;
  /// What the latest update was clipped by.
  at::Tensor clipped_squared_norm_;

  // A graph of the update, and the memory that it reads.
  std::unique_ptr<Graph> update_graph_;
  Tensors graph_gradients_;
  at::Tensor graph_lr_;
  std::atomic<std::int64_t> replayed_updates_ = 0;
};

}  // namespace millrace
