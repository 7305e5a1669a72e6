#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "runtime/comm/comm_thread.h"
#include "runtime/engine/inbox.h"
#include "runtime/engine/job_tracker.h"
#include "runtime/engine/pipeline_spec.h"

namespace millrace {

class RemoteTransport;
class ControlChannel;

/// Takes each message to the inbox and the device of its worker, in whichever process. No call
/// waits for a receiver.
class Router {
 public:
  /// Connects the devices that the pipeline's messages will pass between.
  Router(const PipelineSpec& spec, Backend& backend, JobTracker& tracker, ControlChannel* channel,
         Trace* trace, const CommThread::OnFailure& on_failure);
  ~Router();
  Router(const Router&) = delete;
  Router& operator=(const Router&) = delete;

  Inbox& inbox(int worker) { return inboxes_[worker]; }

  // For workers.
  void send(int replica, const MessageId& id, Message message);
  /// Both are in this process.
  void send_between(int from_worker, int to_worker, const MessageId& id, Message message);
  /// The sum comes back as `gradient_sum_from(worker)`.
  void send_to_all_reduce(int worker, Message message);
  /// Whether NCCL sums the stage's replicas within this process, so that each of them calls that.
  [[nodiscard]] bool all_reduces_here(int stage) const { return reductions_.contains(stage); }

  /// For any thread, before it trusts what a GPU has computed. If a transfer from another process
  /// was aborted, fails the pipeline and throws Stopped.
  void check();

  // For the caller's thread.
  /// The payload, or a copy of it, on `to`; see Route::carry.
  Payload import(Payload payload, at::Device from, at::Device to, bool channels_last);
  /// The threads that have a part in each job, beside the workers.
  [[nodiscard]] int carriers() const;
  /// Hands it to them and to the workers.
  void put(const JobPtr& job);

  /// Stops every worker at its next wait.
  void close();
  /// After `close`, returns when the carriers have ended.
  void stop();
  void synchronize();

 private:
  /// GPU numbers, with -1 for the CPU.
  using Ends = std::pair<int, int>;

  /// An all-reduce between a stage's replicas, and the messages that have come for the next one.
  struct Reduction {
    Reduction(Backend& backend, const std::vector<at::Device>& gpus) : all_reduce(backend, gpus) {}

    AllReduce all_reduce;
    std::mutex mutex;
    /// By worker.
    std::map<int, Message> terms;
  };

  static Ends ends(at::Device from, at::Device to) { return {from.index(), to.index()}; }
  void connect(int from_worker, int to_worker, const PipelineSpec& spec);
  void all_reduce_here(int worker, Message message);

  Backend& backend_;
  const Placement& placement_;
  Trace* trace_;
  std::vector<Inbox> inboxes_;
  /// Stages without a route share their memory.
  std::map<Ends, std::unique_ptr<Route>> routes_;
  std::map<Ends, std::unique_ptr<Route>> imports_;
  /// By stage.
  std::map<int, Reduction> reductions_;
  /// Null in one process.
  std::unique_ptr<RemoteTransport> remote_;
  std::optional<CommThread> comm_thread_;
};

}  // namespace millrace
