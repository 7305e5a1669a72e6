#pragma once

#include <array>
#include <chrono>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "runtime/comm/route.h"
#include "runtime/util/channel.h"

namespace millrace {

/// NCCL connects each of its algorithms at first use, and chooses them by size. All-reduces of
/// these many floats at the start keep those handshakes out of the run.
inline constexpr std::array<std::int64_t, 3> kWarmUpSizes{1, 1 << 16, 1 << 22};

/// Sums tensors over several GPUs of this process with NCCL, on streams of its own.
class AllReduce {
 public:
  /// The GPUs all differ.
  AllReduce(Backend& backend, const std::vector<at::Device>& gpus);

  /// Takes a payload from each GPU, with contiguous tensors of the same sizes and dtypes. Changes
  /// them in place, and does not wait.
  std::vector<Payload> sum(std::vector<Payload> payloads);
  void synchronize();

  [[nodiscard]] Communicator* communicator() const { return communicator_.get(); }

 private:
  std::shared_ptr<Communicator> communicator_;
  std::vector<std::unique_ptr<Stream>> streams_;
};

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
