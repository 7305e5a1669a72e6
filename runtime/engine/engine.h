#pragma once

#include <millrace/pipeline.h>

#include <map>
#include <mutex>
#include <optional>
#include <set>

#include "runtime/engine/checkpoint_store.h"
#include "runtime/engine/result_merger.h"
#include "runtime/engine/worker_group.h"

namespace millrace {

class ControlClient;

/// The inside of a Pipeline, on any back end: it turns the caller's calls into jobs. Across
/// processes it is rank 0's, and each other rank has a ControlServer.
class Engine {
 public:
  Engine(std::vector<Layer> layers, const Plan& plan, const Options& options, Backend& backend);
  ~Engine();
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  std::int64_t push(const Value& input, const Value& target = {});
  std::optional<std::int64_t> try_push(const Value& input, const Value& target = {});
  bool label(std::int64_t index, const Value& target);
  std::optional<Result> pop(std::chrono::nanoseconds timeout) { return tracker_.pop(timeout); }
  void drain();
  std::vector<Result> evaluate(const std::vector<Batch>& batches);
  std::map<std::string, at::Tensor> weights();
  void save(const std::filesystem::path& folder, const std::string& notes = {},
            const std::map<std::string, std::string>& metadata = {});
  Checkpoint load(const std::filesystem::path& folder);
  void set_lr(double lr);
  Stats stats();
  /// Throws InvalidArgument unless the options ask for one.
  const Trace& trace();
  [[nodiscard]] const PipelineSpec& spec() const { return spec_; }
  [[nodiscard]] const Plan& plan() const { return spec_.plan; }
  /// Null in one process.
  ControlClient* client() { return client_.get(); }

 private:
  /// A checked batch.
  struct Prepared {
    std::vector<Batch> microbatches;
    std::vector<double> shares{};
    bool has_loss = false;
  };

  /// A push that waits for its label.
  struct Unlabelled {
    std::int64_t batch = 0;
    std::int64_t rows = 0;
  };

  [[nodiscard]] bool has_loss(const Batch& batch) const;
  [[nodiscard]] Job::Kind kind_of_push(const Batch& batch) const;
  [[nodiscard]] Prepared prepare(const Batch& batch, Job::Kind kind) const;
  /// Makes it the next training step, with that step's rate.
  void set_step(Job& job) const;
  std::int64_t submit_push(const Batch& batch);
  void submit_batch(const std::shared_ptr<Job>& job, const Prepared& batch);
  /// For batches like `first`.
  void submit_capture(const Job& first, const std::vector<DeviceBatch>& microbatches);
  void submit(const std::shared_ptr<Job>& job, std::vector<DeviceBatch> microbatches);

  /// Drains.
  void finish_stream();
  void require_fits(const Snapshot& snapshot) const;

  // As the WorkerGroup's, in all processes.
  /// Unless that has been done since the last drain.
  void take_net();
  void settle();
  /// Settles first.
  void give_net_back();

  const std::unique_ptr<ControlChannel> channel_;
  const PipelineSpec spec_;
  /// Buffers that are meant to be, such as a mask.
  const std::set<std::string> infinite_at_first_;
  JobTracker tracker_;
  ResultMerger merger_;
  WorkerGroup worker_group_;
  const std::unique_ptr<ControlClient> client_;

  /// Makes the calls take turns, and guards all below.
  std::mutex turn_;
  double lr_;
  std::uint64_t seed_;
  std::int64_t jobs_ = 0;
  /// As in the first training Job since the last drain, if there has been one.
  std::optional<std::int64_t> first_batch_;
  /// As in Checkpoint.
  int microbatches_ = 1;
  /// By index.
  std::map<std::int64_t, Unlabelled> unlabelled_;
  /// Whether the replicas' buffers may differ, as batch norm's do after training.
  bool buffers_differ_ = false;
  /// Whether the chunks have been asked for graphs since the network was taken.
  bool has_captured_ = false;
};

}  // namespace millrace
