#pragma once

#include "partition/solve/candidate.h"

namespace millrace {

/// The time and the memory that some consecutive layers take as one chunk of a candidate. It grows
/// a layer at a time, so that the solver pays for each candidate only once.
class ChunkCost {
 public:
  /// Starts empty. `holdings` goes by chunk.
  ChunkCost(const Profile& profile, const Candidate& candidate,
            const std::vector<PeakCounts>& peaks, int chunk, int first);

  void add_layer();

  /// 0 for the small operations around the update.
  [[nodiscard]] double seconds(Op op) const;
  [[nodiscard]] ChunkSeconds seconds() const;
  /// At the peak.
  [[nodiscard]] double bytes() const;
  /// What no further layer can lower.
  [[nodiscard]] double least_bytes() const;

  /// For a micro-batch to reach this chunk from the previous one, and for its gradient to go back.
  [[nodiscard]] double activation_transfer() const;
  [[nodiscard]] double gradient_transfer() const;

 private:
  [[nodiscard]] double reduce_seconds() const;
  [[nodiscard]] double message_bytes() const;
  [[nodiscard]] bool has_gradient_sums() const;

  const Profile& profile_;
  const Candidate& candidate_;
  const DeviceProfile& device_;
  const PeakCounts& held_;
  /// The previous and the next chunk's; the chunk's own at an end of the model.
  const PeakCounts& held_before_;
  const PeakCounts& held_after_;
  /// Null at an end of the model, and between chunks of one stage.
  const LinkProfile* link_in_ = nullptr;
  const LinkProfile* link_out_ = nullptr;
  int chunk_;
  int first_;
  int end_;
  int microbatches_;
  int weight_stash_;
  /// For each batch.
  int trial_steps_ = 0;
  /// From the profile's micro-batch to the candidate's.
  double size_scale_;
  double time_scale_;

  // Sums over the layers. Of `seconds_`, only the times are used.
  LayerCost seconds_;
  double state_ = 0;
  double gradients_ = 0;
  double activations_ = 0;
  /// The gradients that the input half of a split backward pass leaves for the weight half.
  double inner_gradients_ = 0;
  /// The most that one micro-batch needs on its way back, as its activations give way to gradients.
  double sweep_ = 0;

  /// Whether all layers so far are compiled. The gradients' memory is then there throughout, and
  /// each micro-batch in flight keeps the most memory that it ever needs.
  bool is_compiled_ = true;
  double deferred_ = 0;
  /// Like `activations_` and `sweep_`, for a compiled chunk.
  double saved_ = 0;
  double compiled_sweep_ = 0;
};

}  // namespace millrace
