#pragma once

#include "runtime/engine/local_transport.h"
#include "runtime/engine/remote_transport.h"

namespace millrace {

/// Owns the inboxes of this process's workers, and takes each job and message to the right one, in
/// whichever process that is.
class Router {
 public:
  /// `channel` is null in one process, and `trace` may be.
  Router(const PipelineSpec& spec, Backend& backend, JobTracker& tracker, ControlChannel* channel,
         Trace* trace, const CommThread::OnFailure& on_failure);

  Inbox& inbox(int worker) { return inboxes_[worker]; }

  // For workers. See Transport.
  void send(int from_worker, int to_worker, const MessageId& id, Message message);
  void all_reduce(int worker, Message message);

  /// Whether each of the stage's replicas in this process calls `all_reduce`, and not just the
  /// first.
  [[nodiscard]] bool all_reduces_here(int stage) const { return local_.all_reduces(stage); }

  /// Any thread calls this before it trusts what a GPU has computed. If a transfer from another
  /// process was aborted, it fails the pipeline and throws Stopped.
  void check();

  // For the caller's thread.

  /// Brings a batch's tensors to a stage's device; see Route::carry.
  Payload import(Payload payload, at::Device from, at::Device to, bool channels_last);

  /// Hands the job to the workers and the transfer threads.
  void put(const JobPtr& job);
  [[nodiscard]] int transfer_threads() const { return remote_ ? remote_->threads() : 0; }

  /// Stops every worker at its next wait. Any thread may call it.
  void close();
  /// After `close`: returns when the transfer threads have ended.
  void stop();
  void synchronize();

 private:
  Backend& backend_;
  const Placement& placement_;
  Trace* trace_;
  std::vector<Inbox> inboxes_;
  /// By the GPU numbers of their ends, with -1 for the CPU.
  std::map<std::pair<int, int>, std::unique_ptr<Route>> imports_;
  /// Null in one process.
  std::unique_ptr<RemoteTransport> remote_;
  LocalTransport local_;
};

}  // namespace millrace
