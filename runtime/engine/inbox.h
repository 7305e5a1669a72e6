#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <exception>
#include <map>
#include <mutex>
#include <optional>

#include "runtime/engine/job.h"

namespace millrace {

/// Unwinds a worker whose pipeline has failed or is being destroyed.
struct Stopped : std::exception {};

/// One worker's jobs and messages, which are all that it ever waits for. The limit on batches in
/// flight bounds its size.
class Inbox {
 public:
  /// For a worker with a core of its own: waking a thread takes longer than many a wait does.
  void spin_before_sleeping() { spins_ = true; }

  void put(JobPtr job);
  void put(const MessageId& id, Message message);
  void close();

  // These block, and throw Stopped once the inbox is closed.
  JobPtr take_job();
  Message take(const MessageId& id);

 private:
  void wait(std::unique_lock<std::mutex>& lock, c10::function_ref<bool()> has_come);
  void wake(std::unique_lock<std::mutex>& lock);

  bool spins_ = false;
  std::atomic<unsigned> wakings_ = 0;
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::deque<JobPtr> jobs_;
  std::multimap<MessageId, Message> messages_;
  /// The message that the worker waits for. Waking it for anything else would only take a core from
  /// another stage.
  std::optional<MessageId> awaited_;
  bool closed_ = false;
};

}  // namespace millrace
