#pragma once

#include <chrono>
#include <deque>
#include <exception>
#include <functional>
#include <thread>
#include <vector>

#include "runtime/device/all_reduce.h"
#include "runtime/device/route.h"
#include "runtime/util/channel.h"

namespace millrace {

/// The one thread that uses the wires. It issues both ends of each transfer together, so no NCCL
/// kernel ever waits for a partner that another thread has yet to launch. Such a kernel could
/// block that thread's next allocation, and with it the launch.
class Courier {
 public:
  using OnFailure = std::function<void(std::exception_ptr)>;

  /// A transfer fails if it takes longer than `patience` once its data is ready.
  Courier(std::vector<Wire*> wires, OnFailure on_failure,
          std::chrono::milliseconds patience = std::chrono::minutes(2));
  /// Drops what has not been issued, and waits for the rest.
  ~Courier();
  Courier(const Courier&) = delete;
  Courier& operator=(const Courier&) = delete;

  // `deliver` is called on the courier's thread, in the order of the calls.
  void send(Route& route, Parcel parcel, std::function<void(Parcel)> deliver);
  void sum(AllReduce& all_reduce, std::vector<Parcel> parcels,
           std::function<void(std::vector<Parcel>)> deliver);

 private:
  using Clock = std::chrono::steady_clock;

  struct Transfer {
    EventPtr ready;
    EventPtr arrived;
  };

  void work();
  void follow(EventPtr ready, EventPtr arrived);
  void watch();

  std::vector<Wire*> wires_;
  OnFailure on_failure_;
  std::chrono::milliseconds patience_;
  Channel<std::function<void()>> orders_;
  std::deque<Transfer> under_way_;
  Clock::time_point last_progress_;
  std::jthread thread_;
};

}  // namespace millrace
