#pragma once

#include <chrono>
#include <deque>
#include <exception>
#include <functional>
#include <thread>
#include <vector>

#include "runtime/comm/all_reduce.h"
#include "runtime/comm/route.h"
#include "runtime/util/channel.h"

namespace millrace {

/// The one thread that uses the communicators. It issues both ends of each transfer together, so no
/// NCCL kernel ever waits for a partner that another thread has yet to launch. Such a kernel could
/// block that thread's next allocation, and with it the launch.
class CommThread {
 public:
  using OnFailure = std::function<void(std::exception_ptr)>;

  /// A transfer fails if it takes longer than `timeout` once its data is ready.
  CommThread(std::vector<Communicator*> communicators, OnFailure on_failure,
             std::chrono::milliseconds timeout = std::chrono::minutes(2));
  /// Drops what has not been issued, and waits for the rest.
  ~CommThread();
  CommThread(const CommThread&) = delete;
  CommThread& operator=(const CommThread&) = delete;

  // `deliver` is called on this thread, in the order of the calls.
  void send(Route& route, Payload payload, std::function<void(Payload)> deliver);
  void sum(AllReduce& all_reduce, std::vector<Payload> payloads,
           std::function<void(std::vector<Payload>)> deliver);

 private:
  using Clock = std::chrono::steady_clock;

  struct Transfer {
    EventPtr ready;
    EventPtr arrived;
  };

  void work();
  void follow(EventPtr ready, EventPtr arrived);
  void watch();

  std::vector<Communicator*> communicators_;
  OnFailure on_failure_;
  std::chrono::milliseconds timeout_;
  Channel<std::function<void()>> orders_;
  std::deque<Transfer> under_way_;
  Clock::time_point last_progress_;
  std::jthread thread_;
};

}  // namespace millrace
