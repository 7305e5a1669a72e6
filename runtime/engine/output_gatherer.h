#pragma once

#include <optional>
#include <thread>

#include "runtime/comm/comm_thread.h"
#include "runtime/engine/job_tracker.h"
#include "runtime/engine/router.h"
#include "runtime/stage/executor.h"
#include "runtime/util/channel.h"

namespace millrace {

/// Gathers a job's outputs, losses and metrics from one replica's last chunk, and brings them to
/// the host.
///
/// On a GPU a thread of its own waits for the copy, so that no worker ever does. On the CPU the
/// worker hands them on itself, and so in one process learns of a bad loss before any update.
class OutputGatherer {
 public:
  /// `part` holds the outputs, then the micro-batches' losses, and last their metrics. It may
  /// throw NonFiniteLoss.
  using OnResult = std::function<void(const Job& job, int replica, Tensors part)>;

  OutputGatherer(Backend& backend, at::Device device, int replica, JobTracker& tracker,
                 Router& router, Trace* trace, OnResult on_result,
                 CommThread::OnFailure on_failure);
  ~OutputGatherer();
  OutputGatherer(const OutputGatherer&) = delete;
  OutputGatherer& operator=(const OutputGatherer&) = delete;

  /// Takes the replica's micro-batches in order, on the last stage's stream.
  void add(const JobPtr& job, int microbatch, const ForwardPass& pass, Stream& stream);
  void synchronize();

 private:
  struct Finished {
    JobPtr job;
    Payload payload;
  };

  void await_downloads();
  void hand_on(Finished finished);

  Backend& backend_;
  int replica_;
  JobTracker& tracker_;
  Router& router_;
  OnResult on_result_;
  CommThread::OnFailure on_failure_;
  /// By output, then by micro-batch.
  std::vector<Tensors> outputs_;
  Tensors losses_;
  Tensors metrics_;
  std::optional<Route> download_;
  Channel<Finished> downloading_;
  std::jthread downloader_;
};

}  // namespace millrace
