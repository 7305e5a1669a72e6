#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <set>

#include "runtime/engine/checkpoint_store.h"
#include "runtime/engine/control_client.h"
#include "runtime/engine/state_transfer.h"

namespace millrace {

/// The inside of a Pipeline in one process, or on rank 0 of several. It makes every decision, and
/// turns the caller's calls into jobs for the workers. See Pipeline for what its methods do.
class Engine {
 public:
  Engine(std::vector<Layer> layers, const Plan& plan, const Options& options,
         const Cluster& cluster);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  std::int64_t push(const Value& input, const Value& target = {});
  std::optional<std::int64_t> try_push(const Value& input, const Value& target = {});
  std::int64_t push_rows(std::int64_t batch, BatchSize size);
  bool label(std::int64_t index, const Value& target);
  std::optional<Result> pop(std::chrono::nanoseconds timeout) { return tracker_.pop(timeout); }
  void drain();
  std::vector<Result> evaluate(const std::vector<Batch>& batches);
  std::map<std::string, at::Tensor> weights();
  void save(const std::filesystem::path& folder, const std::string& notes = {},
            const std::map<std::string, std::string>& metadata = {});
  void save_weights(const std::filesystem::path& path,
                    const std::map<std::string, std::string>& metadata = {});
  Checkpoint load(const std::filesystem::path& folder);
  void set_lr(double lr);
  void set_groups(const std::vector<Optimizer>& groups);
  Stats stats();
  /// Throws InvalidArgument unless the options ask for a trace.
  const Trace& trace();
  [[nodiscard]] const PipelineSpec& spec() const { return spec_; }
  [[nodiscard]] const Plan& plan() const { return spec_.plan; }

  /// Null in one process.
  ControlClient* client() { return client_.get(); }

 private:
  /// A batch that has been checked and split.
  struct Prepared {
    std::vector<Batch> microbatches;
    std::vector<double> shares{};
    bool has_loss = false;
    /// Takes the place of the micro-batches, under `push_rows`.
    std::optional<LoadedRows> loaded{};
  };

  /// A push that waits for its label.
  struct Unlabelled {
    std::int64_t batch = 0;
    std::int64_t rows = 0;
  };

  [[nodiscard]] bool has_loss(const Batch& batch) const;
  [[nodiscard]] Job::Kind kind_of_push(const Batch& batch) const;
  [[nodiscard]] Prepared prepare(const Batch& batch, Job::Kind kind) const;
  /// Makes the job the next training step, with that step's learning rate.
  void set_step(Job& job) const;

  std::int64_t submit_push(const Batch& batch);
  [[nodiscard]] std::vector<DeviceBatch> to_devices(const Job& job, const Prepared& batch);
  void submit_batch(const std::shared_ptr<Job>& job, const Prepared& batch);
  /// Has the executors record their passes for batches like `first`.
  void submit_capture(const Job& first, const std::vector<DeviceBatch>& microbatches);
  void submit(const std::shared_ptr<Job>& job, std::vector<DeviceBatch> microbatches);
  /// `drain`, for a caller that holds `turn_`.
  void drain_locked();
  void require_fits(const Snapshot& snapshot, const TensorMap& weights,
                    const TensorMap& optimizer_state) const;

  // WorkerGroup's methods of these names, for all processes. `take_model` does nothing if the model
  // has been taken, and `give_model_back` settles first.
  void take_model();
  void settle();
  void give_model_back();

  /// Null in one process, like `client_`.
  const std::unique_ptr<ControlChannel> channel_;
  const PipelineSpec spec_;
  /// Buffers that were infinite from the start, such as a mask; `save` allows them.
  const std::set<std::string> infinite_at_first_;
  JobTracker tracker_;
  ResultMerger merger_;
  WorkerGroup workers_;
  const std::unique_ptr<ControlClient> client_;
  StateTransfer transfer_;

  /// Lets one call in at a time, and guards all below.
  std::mutex turn_;
  double lr_;
  std::vector<Optimizer> groups_;
  int group_count_ = 1;
  std::uint64_t seed_;
  std::int64_t jobs_ = 0;
  /// `Job::first_batch` of the first training job since the last drain, if there has been one.
  std::optional<std::int64_t> first_batch_;
  /// For `Checkpoint::microbatches`.
  int microbatches_ = 1;
  /// By the push's index.
  std::map<std::int64_t, Unlabelled> unlabelled_;
  /// Whether the replicas' buffers may differ, as batch norm's do after training.
  bool buffers_differ_ = false;
  /// Whether a capture job has run since the model was taken.
  bool has_captured_ = false;
  // These stay set if the call is interrupted, so that a later one finishes it.
  bool is_draining_ = false;
  bool is_evaluating_ = false;
};

}  // namespace millrace
