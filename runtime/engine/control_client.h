#pragma once

#include <mutex>
#include <set>

#include "runtime/engine/commands.h"
#include "runtime/engine/result_merger.h"
#include "runtime/engine/worker_group.h"

namespace millrace {

/// Rank 0's handle on the worker groups of the other ranks. Each call sends a command, which their
/// ControlServers carry out. A call that waits for answers throws the pipeline's failure, if there
/// is one. Only one thread at a time may call it, except for `send_return` and `add_stage_stats`.
class ControlClient {
 public:
  /// The other ranks' results go to `merger`.
  ControlClient(const PipelineSpec& spec, ControlChannel& channel, ResultMerger& merger);
  ~ControlClient() { channel_.close(); }
  ControlClient(const ControlClient&) = delete;
  ControlClient& operator=(const ControlClient&) = delete;

  /// Has the ranks take their layers over, as those are in rank 0's model now. Only the tensors
  /// that have changed are sent.
  void take_model();

  /// Does not wait. The micro-batches for other processes must be on the host.
  void start(const Job& job, const std::vector<DeviceBatch>& microbatches);

  /// Waits until the ranks are idle. `trace`, unless it is null, gets what is new in their traces.
  void settle(bool gives_model_back, const Stats& counters, Trace* trace);

  /// The first replica's. The ranks must have settled.
  TensorMap copy_weights(bool with_deferred);
  /// Has the ranks load their rows while `load_own` does that here. Returns all micro-batches'
  /// weights, or throws the first failure.
  std::map<int, double> load_rows(const RowRequest& request,
                                  c10::function_ref<std::map<int, double>()> load_own);
  /// Records that the other ranks hold these weights, so that they are not sent again.
  void remember(const TensorMap& weights);

  void send_return(const commands::Return& message);

  /// Fills in the other ranks' stages, as they were when they last settled.
  void add_stage_stats(std::vector<StageStats>& stages) const;

 private:
  /// Sends `command_for(rank)` to each rank that has a stage, and returns the answers from rank 1
  /// on.
  template <class Answer>
  std::vector<Answer> ask(const auto& command_for) {
    for (int rank = 1; rank < std::ssize(names_); ++rank) {
      channel_.send(rank, command_for(rank));
    }
    std::vector<Answer> answers;
    for (int rank = 1; rank < std::ssize(names_); ++rank) {
      answers.push_back(channel_.receive<Answer>(rank));
    }
    channel_.throw_if_failed();
    return answers;
  }

  [[nodiscard]] bool is_needed(const std::string& name) const;

  const PipelineSpec& spec_;
  ControlChannel& channel_;
  /// By rank: the names of its layers' tensors, but for those with a source.
  std::vector<std::set<std::string>> names_;
  /// Copies of the tensors that the other ranks hold.
  TensorMap known_;

  /// Guards all below.
  mutable std::mutex mutex_;
  std::set<int> following_;
  std::map<int, StageStats> stage_stats_;
};

}  // namespace millrace
