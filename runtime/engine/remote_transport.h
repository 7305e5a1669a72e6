#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "runtime/comm/connection.h"
#include "runtime/comm/control_channel.h"
#include "runtime/engine/inbox.h"
#include "runtime/engine/job_tracker.h"
#include "runtime/engine/pipeline_spec.h"
#include "runtime/engine/transport.h"

namespace millrace {

/// The transfers between processes. It makes them in the order of each job's StepProgram, which the
/// checker has shown to need no buffers, and receives as early as that order allows.
///
/// On a GPU one thread issues all transfers, as NCCL demands. On the CPU each connection has a
/// thread of its own, which follows the same order but skips the other connections' transfers.
class RemoteTransport final : public Transport {
 public:
  /// Connects, together with the other processes. `inboxes` go by worker.
  RemoteTransport(const PipelineSpec& spec, Backend& backend, ControlChannel& channel,
                  std::vector<Inbox>& inboxes, JobTracker& tracker,
                  ControlChannel::OnFailure on_failure);
  ~RemoteTransport() override;
  RemoteTransport(const RemoteTransport&) = delete;
  RemoteTransport& operator=(const RemoteTransport&) = delete;

  /// The number of its threads. Each reports each job as finished to the tracker.
  [[nodiscard]] int threads() const { return static_cast<int>(queues_.size()); }
  void put(const JobPtr& job);

  void send(int from_worker, int to_worker, const MessageId& id, Message message) override;
  void all_reduce(int worker, Message message) override;
  void synchronize() override;

  /// For any thread. If a transfer was aborted, fails the pipeline and throws Stopped.
  void check();
  /// For any thread. Ends the transfers under way, at both ends.
  void close();
  /// Closes, and returns when the threads have ended.
  void stop();

 private:
  /// In rising order.
  using Ranks = std::vector<int>;

  struct TransferQueue {
    Inbox jobs;
    /// What each worker here has left to be sent.
    std::map<int, Inbox> outboxes;
    std::jthread thread;
  };
  struct Endpoint {
    std::unique_ptr<Connection> connection;
    TransferQueue* queue = nullptr;
  };

  [[nodiscard]] Ranks ranks_of(int worker, int other) const;
  [[nodiscard]] std::set<Ranks> groups() const;

  void work(TransferQueue& queue);
  void exchange(const Transfer& transfer, TransferQueue& queue);
  void reduce(int stage, TransferQueue& queue);
  /// Call it before each send, so that nothing that came of an aborted transfer is passed on.
  void confirm_received();
  void fail_unless_explained(const std::exception_ptr& failure);

  const PipelineSpec& spec_;
  const Placement& placement_;
  World& world_;
  std::vector<Inbox>& inboxes_;
  JobTracker& tracker_;
  ControlChannel::OnFailure on_failure_;
  /// By stage: the processes that have a replica of it.
  std::vector<Ranks> replica_ranks_;
  /// The connections that this process is part of.
  std::map<Ranks, Endpoint> endpoints_;

  std::mutex closing_;
  std::condition_variable has_closed_;
  bool is_closed_ = false;
  std::deque<TransferQueue> queues_;
};

}  // namespace millrace
