#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <thread>

#include "runtime/device/cpu.h"

namespace millrace {

/// A thread to run layers on. Its tensor operations use `compute_threads` threads, and its backward
/// passes stay on it. The rest of the program keeps its own settings. `work` must not throw.
std::jthread start_compute_thread(int compute_threads, std::function<void()> work);

/// A thread that moves tensors about. It starts no others, which would take the stages' cores.
std::jthread start_helper_thread(const char* name, std::function<void()> work);

/// Keeps a stage with several threads from collapsing when its cores are shared.
///
/// OpenMP's threads spin for milliseconds while they wait for each other. That is fastest on free
/// cores, but on shared ones each spins through the time that its partner needs. This makes them
/// sleep instead for as long as the stage's thread has to queue for a core. No number changes.
class SpinLimiter {
 public:
  /// Call it often, always on the stage's thread.
  void poll();
  [[nodiscard]] bool is_limiting() const { return idle_team_ != nullptr; }

 private:
  using Clock = std::chrono::steady_clock;

  Clock::time_point polled_at_ = Clock::now();
  Clock::time_point crowded_at_;
  ThreadTimes times_ = thread_times();
  std::shared_ptr<const void> idle_team_;
};

}  // namespace millrace
