#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <future>
#include <mutex>
#include <stop_token>
#include <thread>
#include <utility>
#include <vector>

namespace millrace::experiments {

/// Calls `make(0)`, `make(1)` ... `make(count - 1)` on threads of its own, a few ahead of `next`.
/// Each thread has its own copy of `make`.
template <class Item>
class Prefetcher {
 public:
  static constexpr std::int64_t kCapacity = 8;
  static constexpr std::int64_t kMostItems = 32;

  /// `room` is how many items may exist at once, if they are large.
  Prefetcher(std::int64_t count, const std::function<Item(std::int64_t)>& make, int threads = 1,
             std::int64_t room = kMostItems)
      : count_(count),
        capacity_(std::clamp<std::int64_t>(
            room, 2, std::clamp<std::int64_t>(2L * threads, kCapacity, kMostItems))) {
    while (std::ssize(threads_) < std::min<std::int64_t>(threads, capacity_ / 2)) {
      threads_.emplace_back([this, make](const std::stop_token& stop) { produce(make, stop); });
    }
  }

  /// To be called at most `count` times. Throws what `make` threw for this item.
  Item next() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !started_.empty(); });
    std::future<Item> item = std::move(started_.front());
    started_.pop_front();
    if (wants_refill()) {
      changed_.notify_all();
    }
    lock.unlock();
    return item.get();
  }

 private:
  /// Refilling in bursts wakes the threads less often, and each wake-up interrupts a stage.
  [[nodiscard]] bool wants_refill() const { return std::ssize(started_) <= capacity_ / 2; }

  void produce(const std::function<Item(std::int64_t)>& make, const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (next_index_ < count_ && !stop.stop_requested()) {
      if (std::ssize(started_) >= capacity_) {
        changed_.wait(lock, stop, [&] { return wants_refill(); });
        continue;
      }
      std::packaged_task<Item()> task([&make, index = next_index_++] { return make(index); });
      started_.push_back(task.get_future());
      changed_.notify_all();
      lock.unlock();
      task();
      lock.lock();
    }
  }

  const std::int64_t count_;
  const std::int64_t capacity_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::int64_t next_index_ = 0;
  /// In order, whether or not they are ready.
  std::deque<std::future<Item>> started_;
  /// Last, so that they start after the others exist and end before they go.
  std::vector<std::jthread> threads_;
};

}  // namespace millrace::experiments
