#pragma once

#include <millrace/pipeline.h>

#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>

#include "runtime/engine/job.h"

namespace millrace {

/// What the caller's threads and the pipeline's share: the jobs in flight, the results, the
/// counters and the first failure. Every wait here ends by throwing that failure, if there is one.
class JobTracker {
 public:
  explicit JobTracker(int max_in_flight) : max_in_flight_(max_in_flight) {}

  // For the caller.
  void throw_if_failed() const;
  [[nodiscard]] bool has_room() const;
  [[nodiscard]] bool is_idle() const;
  void wait_for_room();
  void wait_until_idle();
  void begin(const Job& job);
  std::optional<Result> pop(std::chrono::nanoseconds timeout);
  std::vector<Result> take_evaluations();
  [[nodiscard]] Stats stats() const;
  /// No job may be in flight.
  void restore(const Stats& counters);

  // For the pipeline's threads.
  /// One of the threads that `Job::unfinished` counts is done with the job.
  void finish(const Job& job);
  /// Makes the result ready to pop, and then calls `finish`.
  void publish(const Job& job, Result result);
  /// For a batch whose gradient turned out not to be finite after its result had been published.
  void count_skipped_update();
  void fail(std::exception_ptr failure);

 private:
  void wait_until_at_most(int jobs);

  const int max_in_flight_;
  mutable std::mutex mutex_;
  std::condition_variable job_finished_;
  std::condition_variable result_ready_;
  int in_flight_ = 0;
  std::deque<Result> results_;
  std::vector<Result> evaluations_;
  Stats stats_;
  std::exception_ptr failure_;
};

}  // namespace millrace
