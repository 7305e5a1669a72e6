#pragma once

#include <millrace/pipeline.h>

#include <deque>
#include <map>
#include <optional>

#include "runtime/engine/job_tracker.h"
#include "runtime/engine/output_gatherer.h"
#include "runtime/engine/pipeline_spec.h"
#include "runtime/engine/router.h"
#include "runtime/engine/worker.h"

namespace millrace {

class ControlChannel;

/// A micro-batch, on the devices of the stages that take it.
struct DeviceBatch {
  Message input{};
  Message target{};
};

/// The stages in this process, and all that they work with. Calls must take turns, but for `fail`,
/// `stats` and `trace`.
class WorkerGroup {
 public:
  /// `control channel` is null in one process. The arguments must outlive it.
  WorkerGroup(const PipelineSpec& spec, Backend& backend, JobTracker& tracker,
              ControlChannel* channel, const OutputGatherer::OnResult& on_result);
  ~WorkerGroup();
  WorkerGroup(const WorkerGroup&) = delete;
  WorkerGroup& operator=(const WorkerGroup&) = delete;

  /// Stops every worker, in every process.
  void fail(const std::exception_ptr& failure);

  [[nodiscard]] bool has_net() const { return has_net_; }
  /// Takes the network over from the user.
  void take_net();
  /// Waits until threads and devices are idle, and leaves the modules as the user may see them.
  void settle();
  /// Ends what `take_net` began. Threads and devices must be at rest.
  void give_net_back();

  /// For the next job to start.
  std::shared_ptr<const StepProgram> step_program_for(const Call& call);
  /// A copy for a stage's device, or on the host if that stage is in another process.
  Message to_device(const Value& value, int replica, int chunk, bool channels_last);
  /// Whether `start` would wait for all jobs to finish.
  [[nodiscard]] bool must_idle_for(bool evaluates) const;
  /// Takes what is meant for this process from the micro-batches.
  void start(const std::shared_ptr<Job>& job, std::vector<DeviceBatch> microbatches);

  // In workers_state.cpp. Threads and devices must be at rest.
  /// Copies on the CPU, of the first replica's layers here, or of all.
  TensorMap copy_weights(bool of_all_layers);
  /// Sets the named parameters and buffers of the network, which must be the user's.
  void overwrite_weights(const TensorMap& weights);
  /// Of the first replica.
  void export_optimizer(TensorMap& into);
  /// The network must have been taken.
  void import_optimizer(const TensorMap& saved);

  /// Until the devices have done all that those calls have issued.
  void await_callers_streams() const;

  /// Fills in the first replica's stages here.
  void add_times(std::vector<StageStats>& stages);
  /// Null unless the options ask for one. It has all that has ended.
  Trace* trace();

 private:
  [[nodiscard]] bool follows_history(const Call& call) const;
  void submit(const std::shared_ptr<Job>& job);
  void rest();
  /// Runs `work` for each chunk on the caller's stream, and has the next job wait for it.
  void on_callers_streams(c10::function_ref<void(Chunk&)> work);

  void move_other_layers_to_host() const;

  const PipelineSpec& spec_;
  Backend& backend_;
  JobTracker& tracker_;
  ControlChannel* channel_;
  const std::unique_ptr<Trace> trace_;
  Router router_;
  /// By replica, where its last stage is here.
  std::map<int, OutputGatherer> gatherers_;
  std::deque<Worker> workers_;
  /// By replica, then by their order in the model.
  std::vector<Chunk*> chunks_;

  bool has_net_ = false;
  bool last_job_captured_ = false;
  /// Of all layers, if chunks share modules.
  Modes shared_modes_;
  std::vector<EventPtr> fence_;
  /// Only those that are the same for every batch.
  std::map<Call, std::shared_ptr<const StepProgram>> step_programs_;
  /// As `step_program_of` takes it.
  std::shared_ptr<const StepProgram> previous_step_program_;
};

}  // namespace millrace
