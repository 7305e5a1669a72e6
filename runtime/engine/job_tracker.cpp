#include "runtime/engine/job_tracker.h"

#include <algorithm>
#include <utility>

#include "runtime/util/interrupt.h"

namespace millrace {

void JobTracker::throw_if_failed() const {
  const std::lock_guard lock(mutex_);
  if (failure_) {
    std::rethrow_exception(failure_);
  }
}

bool JobTracker::has_room() const {
  const std::lock_guard lock(mutex_);
  return in_flight_ < max_in_flight_;
}

bool JobTracker::is_idle() const {
  const std::lock_guard lock(mutex_);
  return in_flight_ == 0;
}

void JobTracker::wait_for_room() { wait_until_at_most(max_in_flight_ - 1); }

void JobTracker::wait_until_idle() { wait_until_at_most(0); }

void JobTracker::wait_until_at_most(int jobs) {
  std::unique_lock lock(mutex_);
  wait_interruptibly(job_finished_, lock, [&] { return failure_ || in_flight_ <= jobs; });
  if (failure_) {
    std::rethrow_exception(failure_);
  }
}

void JobTracker::begin(const Job& job) {
  const std::lock_guard lock(mutex_);
  ++in_flight_;
  if (job.updates()) {
    ++stats_.steps;
    stats_.lr = job.lr * (job.groups.empty() ? 1 : learning_rate(job.groups.front()));
  }
  if (job.kind == Job::Kind::train || job.kind == Job::Kind::predict ||
      job.kind == Job::Kind::unlabelled) {
    ++stats_.pushed;
  }
}

std::optional<Result> JobTracker::pop(std::chrono::nanoseconds timeout) {
  std::unique_lock lock(mutex_);
  if (timeout.count() > 0) {
    wait_interruptibly(
        result_ready_, lock, [this] { return failure_ || !results_.empty(); }, timeout);
  }
  if (!results_.empty()) {
    Result result = std::move(results_.front());
    results_.pop_front();
    return result;
  }
  if (failure_) {
    std::rethrow_exception(failure_);
  }
  return std::nullopt;
}

std::vector<Result> JobTracker::take_evaluations() {
  const std::lock_guard lock(mutex_);
  return std::exchange(evaluations_, {});
}

Stats JobTracker::stats() const {
  const std::lock_guard lock(mutex_);
  return stats_;
}

void JobTracker::restore(const Stats& counters) {
  const std::lock_guard lock(mutex_);
  stats_ = counters;
}

void JobTracker::finish(const Job& job) {
  if (--job.unfinished == 0) {
    {
      const std::lock_guard lock(mutex_);
      --in_flight_;
    }
    job_finished_.notify_all();
  }
}

void JobTracker::publish(const Job& job, Result result) {
  result.finished = std::chrono::steady_clock::now();
  {
    const std::lock_guard lock(mutex_);
    // After a failure, a device may have produced it from a transfer that was cut off.
    if (failure_) {
      return;
    }
    if (job.kind == Job::Kind::evaluate) {
      evaluations_.push_back(std::move(result));
    } else {
      stats_.completed += job.kind == Job::Kind::label ? 0 : 1;
      stats_.skipped += result.outcome == Result::Outcome::skipped ? 1 : 0;
      if (job.wants_result) {
        results_.push_back(std::move(result));
      }
    }
  }
  result_ready_.notify_one();
  finish(job);
}

void JobTracker::count_skipped_update() {
  const std::lock_guard lock(mutex_);
  ++stats_.skipped;
}

void JobTracker::fail(std::exception_ptr failure) {
  {
    const std::lock_guard lock(mutex_);
    if (!failure_) {
      failure_ = std::move(failure);
    }
  }
  job_finished_.notify_all();
  result_ready_.notify_all();
}

}  // namespace millrace
