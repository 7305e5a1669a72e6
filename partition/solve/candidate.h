#pragma once

#include <millrace/profile.h>

#include <vector>

#include "runtime/schedule/schedule.h"

namespace millrace {

/// One way to run a model: everything but the cut.
struct Candidate {
  const Schedule* schedule = nullptr;
  /// Its ties follow from the cut, and are left out.
  Topology topology{};
  int batch_size = 1;
  int microbatches = 1;
  bool recompute = false;
  int max_in_flight = 1;
  std::vector<StageDevice> devices{};
  /// If given, this is the only cut to consider.
  std::vector<int> balance{};
  bool takes_trial_steps = false;

  [[nodiscard]] const StageDevice& device_of(int chunk) const {
    return devices[topology.stage_of(chunk)];
  }
  /// The most that one replica has.
  [[nodiscard]] int microbatches_each() const {
    return (microbatches + topology.replicas - 1) / topology.replicas;
  }
  /// How many times longer a stage takes when all others on its device are busy too.
  [[nodiscard]] double crowding(int stage) const;
  [[nodiscard]] bool is_crowded() const;
};

/// The layers that must not start a chunk.
std::vector<bool> joined_layers(const Profile& profile, const Candidate& candidate);

/// What a chunk holds at most, in micro-batches.
struct PeakCounts {
  /// Between their forward and backward pass.
  int under_way = 0;
  /// Those among them whose activations are there.
  int tapes = 0;
  /// Those that wait for a recomputation.
  int inputs = 0;
  /// Those between the halves of a split backward pass.
  int halves = 0;
  /// The share of forward passes that are run again.
  double reruns = 0;
};

/// Enough training batches of a candidate to reach and measure its steady state.
struct SampleRun {
  SampleRun(const Candidate& candidate, const Topology& topology);

  Round round;
  /// The batches up to this one are warm-up.
  int first_steady;
  int batches;
  /// By chunk.
  std::vector<PeakCounts> peaks;
};

}  // namespace millrace
