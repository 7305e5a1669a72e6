#pragma once

#include <deque>
#include <map>

#include "runtime/engine/worker.h"

namespace millrace {

/// A micro-batch, on the devices of the stages that take it.
struct DeviceBatch {
  Message input{};
  Message target{};
};

/// The workers of this process, and all that they share. Only one thread at a time may call it,
/// except for `fail`, `add_stage_stats` and `trace`.
class WorkerGroup {
 public:
  /// `channel` is null in one process. The arguments must outlive the group.
  WorkerGroup(const PipelineSpec& spec, Backend& backend, JobTracker& tracker,
              ControlChannel* channel, const OutputGatherer::OnResult& on_result);
  ~WorkerGroup();
  WorkerGroup(const WorkerGroup&) = delete;
  WorkerGroup& operator=(const WorkerGroup&) = delete;

  /// Stops every worker, in every process.
  void fail(const std::exception_ptr& failure);

  /// Takes the model over from the user, who must leave it alone until `give_model_back`.
  void take_model();
  [[nodiscard]] bool has_model() const { return has_model_; }

  /// Waits until threads and devices are idle, and leaves the layers as the user may see them.
  void settle();

  /// Call `settle` first.
  void give_model_back();

  /// What the workers will do for this call, if it is the next one to start.
  std::shared_ptr<const StepProgram> step_program_for(const Call& call);

  /// A copy of `value` on a worker's device, or on the host if that worker is in another process.
  Message to_device(const Value& value, int worker, bool channels_last);

  /// Whether `start` would first wait for all jobs to finish, to switch the layers' modes.
  [[nodiscard]] bool must_idle_for(bool evaluates) const;

  /// Gives the workers the job, and those of its micro-batches that are for them.
  void start(const std::shared_ptr<Job>& job, std::vector<DeviceBatch> microbatches);

  // The next five need idle threads and devices.

  /// CPU copies of the tensors of the first replica's layers here, or of all layers.
  TensorMap copy_weights(bool of_all_layers);
  /// Sets the named parameters and buffers. The model must be with the user.
  void overwrite_weights(const TensorMap& weights);
  /// Adds the first replica's optimizer state.
  void export_optimizer(TensorMap& into);
  /// The model must have been taken.
  void import_optimizer(const TensorMap& saved);
  /// Waits until the devices have done all that those calls have issued.
  void await_callers_streams() const;

  /// Fills in the first replica's stages in this process.
  void add_stage_stats(std::vector<StageStats>& stages);

  /// Has every action that has ended. Null unless the options ask for a trace.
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
  /// By replica, for those whose last stage is here.
  std::map<int, OutputGatherer> gatherers_;
  std::deque<Worker> workers_;
  /// By replica, then by their order in the model.
  std::vector<Chunk*> chunks_;

  bool has_model_ = false;
  bool last_job_captured_ = false;
  /// The modes of all layers, if chunks share modules and so cannot switch their own.
  Modes shared_modes_;
  std::vector<EventPtr> fence_;
  /// A cache of the step programs that do not depend on earlier calls.
  std::map<Call, std::shared_ptr<const StepProgram>> step_programs_;
  /// The step program of the latest call that depends on earlier calls.
  std::shared_ptr<const StepProgram> previous_step_program_;
};

}  // namespace millrace
