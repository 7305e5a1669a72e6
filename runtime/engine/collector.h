#pragma once

#include <millrace/options.h>

#include <deque>
#include <mutex>

#include "runtime/engine/ledger.h"

namespace millrace {

/// Joins what the replicas' outlets make of a job into its result, judges the loss, and publishes
/// the results in order. Any thread may call it.
class Collector {
 public:
  Collector(OnNonFinite on_nonfinite, Ledger& ledger)
      : on_nonfinite_(on_nonfinite), ledger_(ledger) {}

  /// Before the job starts.
  void expect(const JobPtr& job);
  /// `part` is as an Outlet gives it. Throws NonFiniteLoss.
  void add(std::int64_t serial, int replica, Tensors part);

 private:
  struct Pending {
    JobPtr job;
    /// By replica; empty while it is awaited. Those without a micro-batch are left out.
    std::vector<Tensors> parts;
  };

  void publish(const Pending& pending);

  OnNonFinite on_nonfinite_;
  Ledger& ledger_;
  std::mutex mutex_;
  std::deque<Pending> pending_;
};

}  // namespace millrace
