#pragma once

#include <millrace/error.h>
#include <millrace/interrupt.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <mutex>

namespace millrace {

inline constexpr std::chrono::milliseconds kInterruptInterval{50};

inline void throw_if_interrupted() {
  if (InterruptScope::is_requested()) {
    throw Interrupted("the call was interrupted");
  }
}

/// `changed.wait_for`, which an InterruptScope can end. If it throws, the lock is released.
template <class Predicate>
void wait_interruptibly(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                        Predicate is_done,
                        std::chrono::nanoseconds timeout = std::chrono::nanoseconds::max()) {
  using Clock = std::chrono::steady_clock;
  // A longer one would overflow as a deadline.
  constexpr std::chrono::nanoseconds kLongest = std::chrono::years(100);
  const Clock::time_point deadline = Clock::now() + std::min(timeout, kLongest);
  const std::chrono::nanoseconds interval =
      InterruptScope::exists() ? kInterruptInterval : kLongest;
  while (!changed.wait_until(lock, std::min(deadline, Clock::now() + interval), is_done) &&
         Clock::now() < deadline) {
    lock.unlock();
    throw_if_interrupted();
    lock.lock();
  }
}

}  // namespace millrace
