#include "partition/solve/calibration.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "runtime/schedule/plans.h"
#include "runtime/util/numbers.h"

namespace millrace {
namespace {

/// A part of a chunk's time, and the layers' times that make it up.
struct Part {
  double ChunkSeconds::* seconds;
  std::vector<double LayerCost::*> times;
};

/// Measured over predicted, once for each run.
struct Ratios {
  /// Of all chunks together.
  std::vector<double> common;
  /// Of one chunk, beyond that.
  std::vector<double> own;

  /// One slow core looks just like one slow stage, so a difference between stages is believed only
  /// as far as runs add up to show it.
  [[nodiscard]] double factor() const {
    const auto runs = static_cast<double>(own.size());
    return median(common) * std::pow(median(own), runs / (runs + 2));
  }
};

double sum_of(const std::vector<ChunkSeconds>& chunks, double ChunkSeconds::* part) {
  double sum = 0;
  for (const ChunkSeconds& chunk : chunks) {
    sum += chunk.*part;
  }
  return sum;
}

double ratio(double measured, double predicted) { return predicted > 0 ? measured / predicted : 1; }

}  // namespace

Profile calibrate(Profile profile, std::span<const Candidate> candidates,
                  std::span<const TimedCut> runs) {
  const std::array parts{
      Part{&ChunkSeconds::forward, {&LayerCost::forward}},
      Part{&ChunkSeconds::backward,
           {&LayerCost::backward, &LayerCost::backward_input, &LayerCost::backward_weights}},
      Part{&ChunkSeconds::update, {&LayerCost::update, &LayerCost::copy}}};
  std::map<std::pair<LayerCost*, const Part*>, Ratios> ratios;
  for (const auto& [cut, timing] : runs) {
    const Candidate& candidate = candidates[cut.candidate];
    if (candidate.is_crowded()) {
      continue;
    }
    const CostEstimate estimate = CostModel(profile, candidate).estimate(cut.balance);
    const std::vector<int> chunk_of = chunk_of_layers(cut.balance);
    for (const Part& part : parts) {
      const double common =
          ratio(sum_of(timing.chunks, part.seconds), sum_of(estimate.chunks, part.seconds));
      for (int layer = 0; layer < profile.layer_count(); ++layer) {
        const int chunk = chunk_of[layer];
        Ratios& seen =
            ratios[{&profile.devices[candidate.device_of(chunk).kind].layers[layer], &part}];
        seen.common.push_back(common);
        seen.own.push_back(ratio(timing.chunks[chunk].*part.seconds,
                                 common * estimate.chunks[chunk].*part.seconds));
      }
    }
  }
  for (const auto& [place, seen] : ratios) {
    for (double LayerCost::* time : place.second->times) {
      place.first->*time *= seen.factor();
    }
  }
  return profile;
}

}  // namespace millrace
