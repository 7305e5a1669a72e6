#pragma once

#include <deque>
#include <map>
#include <memory>
#include <thread>

#include "runtime/engine/chunk.h"
#include "runtime/engine/job_tracker.h"
#include "runtime/engine/router.h"

namespace millrace {

/// "stage 2", or "stage 2 of replica 1". It also names the thread.
std::string name_of_stage(int stage, int replica = 0);

/// The thread of one stage of one replica. For each job in turn it runs its own list of actions. It
/// knows no schedule, and waits for nothing but the next job and the messages that an action names.
class Worker {
 public:
  /// Placement says how workers are numbered. Only a last stage needs a gatherer.
  Worker(const PipelineSpec& spec, int number, Backend& backend, Router& router,
         JobTracker& tracker, OutputGatherer* gatherer, Trace* trace,
         CommThread::OnFailure on_failure);
  ~Worker();
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  [[nodiscard]] int number() const { return number_; }
  /// `index` counts over the whole model.
  Chunk& chunk(int index) { return chunks_[index / spec_.topology.stages]; }
  Stream& stream() { return *stream_; }
  Stopwatch& stopwatch() { return stopwatch_; }

  /// Abandons what is left, and returns when the thread has ended.
  void stop();

 private:
  void work();
  void perform(const Program& program, std::size_t position, const JobPtr& job);
  void send(const MessageId& id, const Job& job);
  [[nodiscard]] TraceEntry entry_for(Op op, const char* name, const Work& work,
                                     const Job& job) const;
  /// The current exception as a StageError, which says where it happened.
  [[nodiscard]] std::exception_ptr locate_failure(const Action* action) const;

  const PipelineSpec& spec_;
  int number_;
  int replica_;
  int stage_;
  Router& router_;
  JobTracker& tracker_;
  Trace* trace_;
  CommThread::OnFailure on_failure_;
  std::unique_ptr<Stream> stream_;
  Stopwatch stopwatch_;
  std::deque<Chunk> chunks_;
  /// Messages that wait for their exchange.
  std::map<MessageId, Message> outbox_;
  std::jthread thread_;
};

}  // namespace millrace
