#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "runtime/engine/output_gatherer.h"
#include "runtime/model/loss_checks.h"
#include "runtime/stage/graphed_pass.h"
#include "runtime/stage/stage_optimizer.h"

namespace millrace {

/// Some consecutive layers, and the micro-batches that are under way in them.
///
/// While jobs are in flight only its worker may call it, on the stage's stream. In between, only
/// the caller's thread may.
class Chunk {
 public:
  Chunk(const PipelineSpec& spec, int replica, int index, at::Device memory, Stream& stream,
        OutputGatherer* gatherer);
  Chunk(const Chunk&) = delete;
  Chunk& operator=(const Chunk&) = delete;

  /// Before `take`: drops the graphs, unless they still fit the layers as the user has left them.
  void drop_stale_graphs();
  /// Takes the layers over from the user, as they are now.
  void take();
  /// Leaves the modules with their master weights, in the user's modes.
  void rest();
  /// After `rest`, undoes what else `take` did, except for the move to the device. The graphs stay.
  void give_back();
  /// Between `take` and the first job.
  void import_optimizer(const TensorMap& saved);

  [[nodiscard]] int replica() const { return replica_; }
  [[nodiscard]] int index() const { return index_; }
  [[nodiscard]] at::Device device() const { return stream_.device(); }
  [[nodiscard]] const ChunkState& state() const { return state_; }
  StageOptimizer& optimizer() { return optimizer_; }

  // For the sum over the replicas.
  /// The indices of the parameters that are not frozen.
  [[nodiscard]] std::vector<int> trainable() const;
  [[nodiscard]] Skip skip() const { return skip_; }
  void skip_for(Skip reason) { skip_ = std::max(skip_, reason); }

  /// Before the job's actions.
  void begin(const Job& job);
  /// Carries out an action other than a transfer. `backward_is_next` spares a recomputation.
  Messages run(const Action& action, const JobPtr& job, Messages in, bool backward_is_next);

  /// Adds what it has to say of graphs. Any thread may call it.
  void report(StageStats& stats) const;

 private:
  /// A micro-batch between its forward and its backward pass.
  struct Stash {
    JobPtr job;
    WeightStash::Version version;
    Value target{};
    /// Missing if the forward pass is to be run again, on `input`.
    std::shared_ptr<Tape> tape{};
    /// If the forward pass came from a graph. The tape is then this one's.
    std::shared_ptr<GraphedPass> replay{};
    Packed input{};
    /// As the backward pass must see them; empty if the live ones will do.
    Tensors buffers{};
    // In the last chunk, if the label comes late: the tape then ends at the output.
    Packing output{};
    std::optional<Tensors> output_gradients{};
  };

  /// What the graphs were asked for, and what the layers made of it.
  struct Sample {
    Packed input;
    Packed target;
    Packed output{};
  };

  Messages forward(const Work& work, const JobPtr& job, const Messages& in, bool keep_tape);
  Messages infer(const Work& work, const JobPtr& job, const Messages& in);
  void late_loss(const Work& work, const JobPtr& job, const Messages& in);
  Messages backward(const Action& action, Messages in);
  void backward_weights(const Work& work);
  Messages clip(const Action& action, const Messages& in);
  Messages update(const Action& action);

  [[nodiscard]] RngKey key_for(const Work& work, const Job& job, int layer) const;
  Tape run_layers(const Work& work, const Job& job, const Packed& input, const Value& target,
                  Outcome& outcome);
  /// Adds the loss and the metric of `outcome.output`.
  void score(const Work& work, const Job& job, const Value& target, Outcome& outcome);
  void note_loss(const at::Tensor& loss);
  [[nodiscard]] bool checks_loss_of(const Job& job) const;
  void check_loss(const Value& output, const Value& target);
  /// Under OnNonFinite::stop, while the gradient can still say where the trouble began.
  void refuse_bad_gradient(std::int64_t step) const;
  Messages pass_on(const Work& work, const JobPtr& job, const Outcome& outcome);
  /// The gradients that a backward pass starts from; none if there is nothing to do.
  Tensors seeds_for(const Work& work, Stash& stash, Messages in);
  Tensors run_backward(Op op, Stash& stash, Tensors gradients);
  void refuse_unregistered_parameters(const Tape& tape) const;
  void refuse_buffers_that_a_twin_shares();

  // In chunk_capture.cpp.
  /// A capture job's action. Passes on a sample for the next chunk, which is empty if the layers
  /// failed.
  Messages capture(const Job& job, const Messages& in);
  /// Leaves no trace in the weights or buffers.
  Packed try_capture(const Job& job, const Packed& input, const Packed& target);
  Packed warm_up(const Job& job, const Packed& input, const Packed& target, bool differentiates);
  void capture_graphs(const Job& job, const Packed& input, const Packed& target);
  void drop_graphs();
  /// The modules' modes, and libtorch's choices of precision: all is frozen into a graph.
  [[nodiscard]] std::vector<bool> graph_modes() const;
  Outcome replay_forward(GraphedPass& replay, const Work& work, const Job& job, const Messages& in);
  /// One that is free and suits the micro-batch, or null.
  std::shared_ptr<GraphedPass> pass_for(const Work& work, const Job& job, const Messages& in,
                                        const void* version);
  void note_obstacle(const std::string& obstacle);

  /// Among those of the whole batch.
  [[nodiscard]] int microbatch_of(const Work& work, const Job& job) const {
    return job.step_program->replica_programs[replica_].first + work.microbatch;
  }
  [[nodiscard]] bool is_last() const { return spec_.topology.is_last(index_); }
  [[nodiscard]] Packed target_in(const Messages& in) const {
    return is_last() ? in.back().packed() : Packed();
  }
  [[nodiscard]] bool skips() const { return spec_.options.on_nonfinite == OnNonFinite::skip; }
  [[nodiscard]] bool is_on_cpu() const { return stream_.device().is_cpu(); }
  [[nodiscard]] bool is_exact() const { return spec_.placement.schedule->exact; }

  const PipelineSpec& spec_;
  int replica_;
  int index_;
  int first_layer_;
  std::span<const Layer> layers_;
  at::Device memory_;
  Stream& stream_;
  OutputGatherer* gatherer_;
  ChunkState state_;
  StageOptimizer optimizer_;
  /// Whether another replica runs the same modules.
  bool has_twin_here_;
  Modes modes_;
  std::vector<Segment> segments_;
  std::map<Work, Stash> stashes_;
  bool parameters_checked_ = false;
  /// Of the next update.
  Skip skip_ = Skip::no;

  // In the last chunk.
  bool loss_parameters_checked_ = false;
  /// How many more micro-batches to check the loss on, each together with the one before.
  int loss_checks_ = 8;
  std::optional<Scored> previous_scored_;

  // Only with Options::cuda_graphs.
  std::optional<Sample> sample_;
  std::vector<bool> graph_modes_;
  GraphGenerators generators_;
  std::vector<std::shared_ptr<GraphedPass>> passes_;
  std::atomic<std::int64_t> captures_ = 0;
  std::atomic<std::int64_t> replayed_passes_ = 0;
  mutable std::mutex obstacle_mutex_;
  std::string obstacle_;

  // Only under OnNonFinite::skip.
  Tensors buffers_before_batch_;
  /// Not, say, a mask of -inf.
  Tensors finite_buffers_;
};

}  // namespace millrace
