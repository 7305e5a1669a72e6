#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "runtime/comm/comm_thread.h"
#include "runtime/engine/inbox.h"
#include "runtime/engine/pipeline_spec.h"
#include "runtime/engine/transport.h"

namespace millrace {

/// The transfers within this process. Workers that share their memory just hand tensors over; the
/// others have a Route. A CommThread issues whatever goes by NCCL.
class LocalTransport final : public Transport {
 public:
  /// Connects the devices that messages will pass between. `inboxes` go by worker.
  LocalTransport(const PipelineSpec& spec, Backend& backend, std::vector<Inbox>& inboxes,
                 Trace* trace, const CommThread::OnFailure& on_failure);

  void send(int from_worker, int to_worker, const MessageId& id, Message message) override;
  /// Only for a stage that `all_reduces`.
  void all_reduce(int worker, Message message) override;
  void synchronize() override;

  /// Whether NCCL sums the stage's replicas within this process.
  [[nodiscard]] bool all_reduces(int stage) const { return reductions_.contains(stage); }

 private:
  /// An all-reduce between a stage's replicas, and the messages that have come for the next one.
  struct Reduction {
    Reduction(Backend& backend, const std::vector<at::Device>& gpus) : all_reduce(backend, gpus) {}

    AllReduce all_reduce;
    std::mutex mutex;
    /// By worker.
    std::map<int, Message> terms;
  };

  /// The two workers' GPU numbers, with -1 for the CPU.
  [[nodiscard]] std::pair<int, int> ends(int from_worker, int to_worker) const {
    return {placement_.devices[from_worker].index(), placement_.devices[to_worker].index()};
  }

  const Placement& placement_;
  std::vector<Inbox>& inboxes_;
  std::map<std::pair<int, int>, std::unique_ptr<Route>> routes_;
  /// By stage.
  std::map<int, Reduction> reductions_;
  std::optional<CommThread> comm_thread_;
};

}  // namespace millrace
