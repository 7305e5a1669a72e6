#pragma once

#include <vector>

#include "partition/solve/chunk_cost.h"

namespace millrace {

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
