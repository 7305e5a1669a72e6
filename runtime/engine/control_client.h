#pragma once

#include <mutex>
#include <set>
#include <string_view>

#include "runtime/comm/control_channel.h"
#include "runtime/engine/result_merger.h"
#include "runtime/engine/worker_group.h"

namespace millrace {

/// The other ranks' worker groups, as rank 0 sees them. Each call is an order that a ControlServer
/// carries out. Those that wait for the answers throw the pipeline's failure. Calls must take
/// turns, but for `conclude` and `add_times`.
class ControlClient {
 public:
  /// Their results go to `merger`.
  ControlClient(const PipelineSpec& spec, ControlChannel& channel, ResultMerger& merger);
  ~ControlClient();
  ControlClient(const ControlClient&) = delete;
  ControlClient& operator=(const ControlClient&) = delete;

  /// They take their layers over, as those are in rank 0's network now. Only what differs from
  /// their own is sent.
  void take_net();
  /// Does not wait. Those micro-batches that are for another process are on the host.
  void start(const Job& job, const std::vector<DeviceBatch>& microbatches);
  /// `trace`, unless it is null, gets what is new in theirs.
  void settle(bool give_net_back, const Stats& counters, Trace* trace);

  // They must have settled.
  /// Of the first replica.
  TensorMap copy_weights();
  /// Tells it that they have these numbers.
  void remember(const TensorMap& weights);
  void export_optimizer(TensorMap& into);
  void import_optimizer(const TensorMap& saved);

  /// Ends the call of that name on the other ranks, with this outcome or failure.
  void conclude(std::string_view call, const Json& outcome,
                const std::exception_ptr& failure = nullptr);
  /// Fills in their stages, as they were when they last settled.
  void add_times(std::vector<StageStats>& stages) const;

 private:
  /// Sends each rank that has a stage its packet, and gives their answers, from rank 1 on.
  std::vector<Packet> ask(c10::function_ref<Packet(int rank)> packet_for);
  TensorMap gather(std::string_view kind);
  [[nodiscard]] bool is_needed(const std::string& name) const;

  const PipelineSpec& spec_;
  ControlChannel& channel_;
  /// By rank: the names of its layers' parameters and buffers.
  std::vector<std::set<std::string>> names_;
  TensorMap known_;

  /// Guards all below.
  mutable std::mutex mutex_;
  /// Ranks that are in `follow`, and need not hear where a call ends.
  std::set<int> following_;
  std::map<int, StageStats> times_;
};

}  // namespace millrace
