#pragma once

#include <map>
#include <memory>
#include <optional>

#include "runtime/engine/output_gatherer.h"
#include "runtime/model/losses.h"
#include "runtime/stage/executor.h"
#include "runtime/stage/stage_optimizer.h"

namespace millrace {

/// Some consecutive layers, and the micro-batches that are in flight in them. It carries out a
/// schedule's actions: its StageExecutor runs the passes, and its StageOptimizer the updates.
/// Recomputation, late labels and the skipping of bad batches are handled here.
///
/// While jobs are in flight only its worker may call it, on the stage's stream. In between, only
/// the caller's thread may.
class Chunk {
 public:
  /// Only the last chunk uses `gatherer`.
  Chunk(const PipelineSpec& pipeline, const ChunkId& id, at::Device memory, Stream& stream,
        OutputGatherer* gatherer);
  Chunk(const Chunk&) = delete;
  Chunk& operator=(const Chunk&) = delete;

  /// Before `take`: drops the executor's recording, unless it fits the layers as they are now.
  void drop_stale_recording();

  /// Takes the layers over from the user, as they are now.
  void take();

  /// Points the layers at their master weights, and puts them into the user's modes.
  void rest();

  /// After `rest`: undoes the rest of `take`, except for the move to the device.
  void give_back();

  /// Call it between `take` and the first job.
  void forget_optimizer();

  [[nodiscard]] int replica() const { return replica_; }
  [[nodiscard]] int index() const { return spec_.index; }
  [[nodiscard]] at::Device device() const { return stream_.device(); }
  [[nodiscard]] const ChunkState& state() const { return state_; }
  StageOptimizer& optimizer() { return optimizer_; }

  /// The indices of the parameters that are not frozen.
  [[nodiscard]] std::vector<int> trainable() const;

  /// Why the next update will be left out, if it will.
  [[nodiscard]] Skip skip() const { return skip_; }
  void skip_for(Skip reason) { skip_ = std::max(skip_, reason); }

  /// Call it before the job's actions.
  void begin(const Job& job);

  /// Carries out an action other than a transfer. `backward_is_next` saves a recomputation.
  Messages run(const Action& action, const JobPtr& job, Messages in, bool backward_is_next);

  /// Adds the executor's counts. Any thread may call it.
  void report(StageStats& stats) const { executor_->report(stats); }

 private:
  /// A micro-batch between its forward and its backward pass.
  struct InFlight {
    /// It keeps its input only if the forward pass is to be run again.
    Microbatch microbatch{};
    /// Its share of the batch's loss.
    double share = 0;
    /// Null until the forward pass has been run again.
    std::shared_ptr<Activations> activations{};
    /// The buffers as the backward pass must see them; empty if the live ones will do.
    Tensors buffers{};
    /// Under `partime`, a good gradient meets a bad batch's activations before its loss is known.
    bool is_bad_batch = false;
    // In the last chunk, if the label comes late: the activations then end at the output.
    Packing output{};
    std::optional<Tensors> output_gradients{};
  };

  // These carry out the Op of their name.
  Messages forward(const Work& work, const JobPtr& job, const Messages& in, bool keeps_activations);
  Messages infer(const Work& work, const JobPtr& job, const Messages& in);
  void late_loss(const Work& work, const JobPtr& job, const Messages& in);
  Messages backward(const Action& action, Messages in);
  void backward_weights(const Work& work);
  Messages clip(const Action& action, const Messages& in);
  Messages update(const Action& action);

  [[nodiscard]] Microbatch microbatch_for(const Work& work, const Job& job,
                                          const Messages& in) const;
  /// Sends the output to the next chunk, or to the gatherer.
  Messages pass_on(const Work& work, const JobPtr& job, const ForwardPass& pass);
  /// The gradients that a backward pass starts from; none if there is nothing to do.
  Tensors seeds_for(InFlight& in_flight, Messages in);
  Tensors run_backward(Op op, const InFlight& in_flight, Tensors gradients);
  void drop_recording();

  // Checks for what would train wrongly.
  void check_loss(const ForwardPass& pass);
  void check_mean_over_rows(const Value& output, const Value& target);
  void refuse_bad_gradient(std::int64_t step) const;
  void refuse_unregistered_parameters(const Activations& activations) const;
  void refuse_moving_buffers_in_replicas();

  [[nodiscard]] bool skips() const { return spec_.options.on_nonfinite == OnNonFinite::skip; }
  [[nodiscard]] bool is_on_cpu() const { return stream_.device().is_cpu(); }
  [[nodiscard]] bool is_exact() const { return spec_.schedule->exact; }

  const PipelineSpec& pipeline_;
  const ChunkSpec spec_;
  int replica_;
  Stream& stream_;
  OutputGatherer* gatherer_;
  ChunkState state_;
  StageOptimizer optimizer_;
  std::unique_ptr<StageExecutor> executor_;
  /// Whether another replica in this process runs the same layers.
  bool has_replica_here_;
  Modes modes_;

  std::map<Work, InFlight> in_flight_;
  Skip skip_ = Skip::no;

  bool parameters_checked_ = false;
  bool loss_parameters_checked_ = false;
  /// How many more micro-batches to check the loss on, each together with the one before.
  int loss_checks_ = 8;
  std::optional<Scored> previous_scored_;

  // Only under OnNonFinite::skip.
  Tensors buffers_before_batch_;
  /// The buffers that were finite at `take`, unlike a mask of -inf.
  Tensors finite_buffers_;
};

}  // namespace millrace
