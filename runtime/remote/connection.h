#pragma once

#include "runtime/device/backend.h"
#include "runtime/engine/job.h"
#include "runtime/ranks/world.h"

namespace millrace {

/// Carries messages between the stages of some processes: by Gloo, or by NCCL on a stream of its
/// own. One thread at a time may use it, and the other ends must make the matching calls.
class Connection {
 public:
  /// All of `ranks` make theirs at once. `device` is this process's.
  Connection(World& world, const std::string& name, const std::vector<int>& ranks, Backend& backend,
             at::Device device);

  /// Between two processes. Gives what the other sends, if this one `expects` any.
  std::vector<Message> exchange(const std::vector<Message>& messages, bool expects);
  /// Of a message from `Op::reduce`, whose tensors it changes.
  Message all_reduce(Message message);

  void synchronize();
  /// For any thread; see Circle.
  void close() noexcept;

 private:
  Backend& backend_;
  std::unique_ptr<Stream> stream_;
  std::unique_ptr<Circle> host_;
  /// Null on the CPU.
  std::unique_ptr<Circle> gpus_;
  Habits habits_;
};

}  // namespace millrace
