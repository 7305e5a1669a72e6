#pragma once

#include <mutex>

#include "runtime/comm/message.h"
#include "runtime/comm/world.h"
#include "runtime/device/backend.h"

namespace millrace {

/// Carries messages between the stages of some processes: by Gloo, or by NCCL on a stream of its
/// own. One thread at a time may use it, and the other ends must make the matching calls.
///
/// NCCL's communicators outlive a connection that ends while idle, and serve the next one.
class Connection {
 public:
  /// All of `ranks` construct theirs at the same time. `device` is this process's.
  Connection(World& world, const std::string& name, const std::vector<int>& ranks, Backend& backend,
             at::Device device);
  ~Connection();
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  /// For a connection of two processes. Sends `messages`, and returns the other's if `expects` is
  /// set.
  Messages exchange(const Messages& messages, bool expects);
  /// Sums a message from `Op::reduce` over the processes, in place.
  Message all_reduce(Message message);

  /// For any thread. An aborted NCCL transfer ends as if it had succeeded, with its buffer
  /// unwritten. This throws if that may have happened to one that has ended.
  void check() const;
  /// Waits for what has been received so far, and checks.
  void confirm_received();
  void synchronize();
  /// For any thread; see ProcessGroup.
  void close() noexcept;

 private:
  /// Takes the process group that an earlier connection left, if all ranks have the same.
  bool reuse_gpus();
  void join_gpus(World& world, const std::string& name);
  /// Throws if the connection is closed.
  void begin_transfer();

  Backend& backend_;
  std::vector<int> ranks_;
  std::unique_ptr<Stream> stream_;
  std::unique_ptr<ProcessGroup> host_;
  /// Null on the CPU.
  std::unique_ptr<ProcessGroup> gpus_;
  SizeCaches caches_;
  EventPtr last_received_;

  /// Guards all below.
  std::mutex mutex_;
  /// See IdleProcessGroup.
  std::int64_t signature_ = 0;
  bool is_idle_ = false;
  bool is_closed_ = false;
};

}  // namespace millrace
