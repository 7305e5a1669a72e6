#pragma once

#include <millrace/options.h>

#include <deque>
#include <mutex>

#include "runtime/engine/job_tracker.h"

namespace millrace {

/// Merges the replicas' parts of a job into its Result, checks that the loss is finite, and
/// publishes the results in order. Any thread may call it.
class ResultMerger {
 public:
  ResultMerger(OnNonFinite on_nonfinite, JobTracker& tracker)
      : on_nonfinite_(on_nonfinite), tracker_(tracker) {}

  /// Call it before the job starts.
  void expect(const JobPtr& job);
  /// `part` is as an OutputGatherer gives it. Throws NonFiniteLoss.
  void add(std::int64_t serial, int replica, Tensors part);

 private:
  struct Pending {
    JobPtr job;
    /// By replica; empty while it is awaited. Those without a micro-batch are left out.
    std::vector<Tensors> parts;
  };

  void publish(const Pending& pending);

  OnNonFinite on_nonfinite_;
  JobTracker& tracker_;
  std::mutex mutex_;
  std::deque<Pending> pending_;
};

}  // namespace millrace
