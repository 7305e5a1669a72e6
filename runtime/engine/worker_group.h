#pragma once

#include <deque>
#include <map>
#include <set>

#include "runtime/engine/checkpoint_store.h"
#include "runtime/engine/microbatch.h"
#include "runtime/engine/worker.h"

namespace millrace {

/// A tensor, and the device of the stage that has it.
struct TensorOnDevice {
  at::Tensor tensor;
  at::Device device;
};

/// A micro-batch, on the devices of the stages that take it.
struct DeviceBatch {
  Message input{};
  Message target{};
};

/// What one process has loaded of a batch.
struct LoadedRows {
  std::map<int, std::vector<DeviceBatch>> by_replica{};
  /// By the micro-batch's number in the batch.
  std::map<int, double> weights{};

  /// All of the job's micro-batches, of which the other processes' are empty. A capture takes each
  /// replica's first.
  [[nodiscard]] std::vector<DeviceBatch> for_job(const Job& job) const;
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

  /// Loads the inputs of the first stages here, and the targets of the last.
  LoadedRows load_rows(const RowRequest& request);
  /// Whether `start` would first wait for all jobs to finish, to switch the layers' modes.
  [[nodiscard]] bool must_idle_for(bool evaluates) const;

  /// Gives the workers the job, and those of its micro-batches that are for them.
  void start(const std::shared_ptr<Job>& job, std::vector<DeviceBatch> microbatches);

  // The next eight need idle threads and devices.

  /// CPU copies of the tensors of the first replica's layers here, or of all that exist here.
  TensorMap copy_weights(bool of_all_layers, bool with_deferred = true);
  /// The first replica's tensors here, not copies. Rank 0 also has every weight without a source.
  std::map<std::string, TensorOnDevice> state(StatePart part);
  [[nodiscard]] TensorOnDevice with_device(const at::Tensor& weight) const;
  /// Runs `work` on the caller's stream for the tensor's device.
  void on_stream_of(const TensorOnDevice& tensor, c10::function_ref<void()> work);
  /// Contiguous and on the CPU. It is a copy only where it has to be.
  at::Tensor on_host(const TensorOnDevice& tensor);
  /// Sets those of the tensors that belong here. For weights the model must be with the user. For
  /// the optimizer it must have been taken, and `forget_optimizer` called.
  void put(StatePart part, const TensorMap& tensors);
  /// Whether `put` has a use for the tensor of that name.
  [[nodiscard]] bool wants(StatePart part, const std::string& name) const;
  void forget_optimizer();
  /// Makes the deferred parameters that belong here, and frees the others. Returns the names of
  /// those that their sources did not give.
  std::vector<std::string> make_deferred(bool may_use_sources);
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
  void overwrite_weights(const TensorMap& weights);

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

  /// The names of the weights that exist here, and of the parameters that are updated here.
  std::set<std::string> weight_names_;
  std::set<std::string> updated_names_;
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
