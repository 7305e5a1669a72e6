#pragma once

#include "runtime/comm/message.h"

namespace millrace {

/// Moves messages between the devices of workers, and puts them into the receivers' inboxes. No
/// call waits for a receiver. LocalTransport does that within a process, and RemoteTransport across
/// processes.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual void send(int from_worker, int to_worker, const MessageId& id, Message message) = 0;

  /// Sums the message with those of the stage's other replicas. The sum comes back to the worker's
  /// inbox as `gradient_sum_from(worker)`.
  virtual void all_reduce(int worker, Message message) = 0;

  /// Waits until the devices have done all transfers so far.
  virtual void synchronize() = 0;
};

}  // namespace millrace
