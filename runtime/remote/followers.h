#pragma once

#include <mutex>
#include <set>
#include <string_view>

#include "runtime/engine/collector.h"
#include "runtime/engine/crew.h"
#include "runtime/remote/liaison.h"

namespace millrace {

/// The other ranks' crews, as rank 0 sees them. Each call is an order that a Follower carries out.
/// Those that wait for the answers throw the pipeline's failure. Calls must take turns, but for
/// `conclude` and `add_times`.
class Followers {
 public:
  /// Their results go to `collector`.
  Followers(const Blueprint& blueprint, Liaison& liaison, Collector& collector);
  ~Followers();
  Followers(const Followers&) = delete;
  Followers& operator=(const Followers&) = delete;

  /// They take their layers over, as those are in rank 0's network now. Only what differs from
  /// their own is sent.
  void take_net();
  /// Does not wait. Those micro-batches that are for another process are on the host.
  void start(const Job& job, const std::vector<Admitted>& microbatches);
  /// `trace`, unless it is null, gets what is new in theirs.
  void settle(bool give_net_back, const Stats& counters, Trace* trace);

  // They must have settled.
  /// Of the first replica.
  TensorMap copy_weights();
  /// Tells it that they have these numbers.
  void remember(const TensorMap& weights);
  void export_optimizer(TensorMap& into);
  void import_optimizer(const TensorMap& saved);

  /// Ends the call of that name on the other ranks, with this outcome or failure.
  void conclude(std::string_view call, const Json& outcome,
                const std::exception_ptr& failure = nullptr);
  /// Fills in their stages, as they were when they last settled.
  void add_times(std::vector<StageStats>& stages) const;

 private:
  /// Sends each rank that has a stage its letter, and gives their answers, from rank 1 on.
  std::vector<Letter> ask(c10::function_ref<Letter(int rank)> letter_for);
  TensorMap gather(std::string_view kind);
  [[nodiscard]] bool is_needed(const std::string& name) const;

  const Blueprint& blueprint_;
  Liaison& liaison_;
  /// By rank: the names of its layers' parameters and buffers.
  std::vector<std::set<std::string>> names_;
  TensorMap known_;

  /// Guards all below.
  mutable std::mutex mutex_;
  /// Ranks that are in `follow`, and need not hear where a call ends.
  std::set<int> following_;
  std::map<int, StageStats> times_;
};

}  // namespace millrace
