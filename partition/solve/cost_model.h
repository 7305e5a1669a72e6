#pragma once

#include <vector>

#include "partition/solve/chunk_cost.h"

namespace millrace {

/// What a cut is predicted to come to.
struct CostEstimate {
  struct Stage {
    /// Busy, for each batch.
    double seconds = 0;
    double bytes = 0;
  };

  /// From one batch to the next, in the steady state.
  double step_seconds = 0;
  std::vector<ChunkSeconds> chunks{};
  std::vector<Stage> stages{};
  /// Whether every stage stays within its memory limit.
  bool fits = true;
  /// The step if every stage had a device to itself.
  double unshared_step_seconds = 0;

  /// What to rank cuts by. On one shared device they all have the same step, yet an even one leaves
  /// the device most to overlap.
  [[nodiscard]] double score() const { return 0.95 * step_seconds + 0.05 * unshared_step_seconds; }

  /// The share of the stages' time in which they are busy.
  [[nodiscard]] double efficiency() const;
};

/// Predicts the cuts of one candidate. The profile and the candidate must outlive it.
class CostModel {
 public:
  CostModel(const Profile& profile, const Candidate& candidate);

  /// An empty one.
  [[nodiscard]] ChunkCost empty_chunk(int chunk, int first) const {
    return {profile_, candidate_, run_.peaks, chunk, first};
  }
  /// Runs the simulator.
  [[nodiscard]] CostEstimate estimate(const std::vector<int>& balance) const;
  /// How many actions that takes.
  [[nodiscard]] std::size_t effort() const;

 private:
  [[nodiscard]] double simulate_step(const std::vector<int>& balance,
                                     const std::vector<ChunkCost>& chunks) const;

  const Profile& profile_;
  const Candidate& candidate_;
  SampleRun run_;
};

}  // namespace millrace
