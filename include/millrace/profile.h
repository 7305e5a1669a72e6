#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

// All that the planner knows of a model and its hardware. Times are in seconds. Whatever grows with
// the batch is given for one micro-batch of `Profile::rows` samples.

namespace millrace {

/// A layer's sizes, which are the same on every device.
struct LayerSizes {
  std::string name{};
  std::int64_t parameters = 0;
  /// Includes the buffers.
  std::int64_t parameter_bytes = 0;
  /// Counts only the trainable parameters.
  std::int64_t gradient_bytes = 0;
  std::int64_t optimizer_bytes = 0;
  /// What crosses a cut after this layer, and what comes back.
  std::int64_t cut_bytes = 0;
  std::int64_t cut_gradient_bytes = 0;

  bool operator==(const LayerSizes&) const = default;
};

/// A layer's times and memory on one kind of device.
struct LayerCost {
  double forward = 0;
  double backward = 0;
  /// The halves of a split backward pass.
  double backward_input = 0;
  double backward_weights = 0;
  double update = 0;
  /// One pass over the trainable weights, as for a version or a sum of gradients.
  double copy = 0;
  /// What this layer saves for the backward pass, unless an earlier layer has saved it already.
  std::int64_t activation_bytes = 0;
  /// The part of the cut that no layer has saved yet.
  std::int64_t unsaved_cut_bytes = 0;
  /// Memory that it needs only while one of its passes runs, not counting weight gradients.
  std::int64_t workspace_bytes = 0;
  /// The part of its input that is neither saved nor passed on.
  std::int64_t dropped_bytes = 0;
  /// Whether it ran compiled, as it will in a chunk that has only such layers.
  bool compiled = false;
  /// If so, what the weight half of a split backward pass needs from the passes before.
  std::int64_t deferred_bytes = 0;

  bool operator==(const LayerCost&) const = default;
};

/// A kind of device. A CPU with another number of threads is another kind.
struct DeviceProfile {
  std::string name{};
  /// Where it was measured, such as "cuda:0".
  std::string device{};
  int threads = 1;
  std::int64_t memory_bytes = 0;
  /// What a backward pass costs, however few layers it has.
  double overhead = 0;
  /// The part of the passes' time that does not shrink with the micro-batch.
  double fixed_share = 0;
  std::vector<LayerCost> layers{};

  bool operator==(const DeviceProfile&) const = default;
};

struct LinkProfile {
  std::string from{};
  std::string to{};
  double latency = 0;
  /// In bytes a second.
  double bandwidth = 1;
  /// False if both stages use the same memory, so that nothing is copied.
  bool copies = true;

  [[nodiscard]] double seconds_for(double bytes) const { return latency + bytes / bandwidth; }
  bool operator==(const LinkProfile&) const = default;
};

/// Two layers that have a tensor in common.
struct Sharing {
  int first = 0;
  int last = 0;
  std::int64_t bytes = 0;

  bool operator==(const Sharing&) const = default;
};

struct Profile {
  /// For information; may be empty.
  std::string model{};
  int batch_size = 1;
  int rows = 1;
  bool trains = true;
  bool channels_last = false;
  /// Includes the target.
  std::int64_t input_bytes = 0;
  std::vector<LayerSizes> layers{};
  std::vector<Sharing> shared_buffers{};
  /// Lists only trainable weights.
  std::vector<Sharing> tied_weights{};
  std::vector<DeviceProfile> devices{};
  std::vector<LinkProfile> links{};

  [[nodiscard]] int layer_count() const { return static_cast<int>(layers.size()); }
  [[nodiscard]] std::vector<std::string> layer_names() const { return each(&LayerSizes::name); }
  [[nodiscard]] std::vector<std::int64_t> parameter_counts() const {
    return each(&LayerSizes::parameters);
  }
  template <class Field>
  [[nodiscard]] std::vector<Field> each(Field LayerSizes::* field) const {
    std::vector<Field> values;
    values.reserve(layers.size());
    for (const LayerSizes& layer : layers) {
      values.push_back(layer.*field);
    }
    return values;
  }
  bool operator==(const Profile&) const = default;
};

/// The versioned text of a `profile.json`.
std::string to_json(const Profile& profile);
/// Throws InvalidArgument, naming the field at fault.
Profile profile_from_json(std::string_view text);

/// Where one stage of the first replica runs.
struct StageDevice {
  /// An index into `Profile::devices`.
  int kind = 0;
  /// Stages with the same number share a device.
  int device = 0;
  /// How many of those stages the device runs at full speed at once, after the other replicas have
  /// taken their share.
  double lanes = 1;
  double memory_limit = 0;
  /// To the next stage, or from the last to the first.
  LinkProfile link{};
  /// To the stage's other replicas.
  LinkProfile replica_link{};
  /// Whether those form a ring to sum their gradients. Otherwise all send to the first.
  bool reduces_in_a_ring = true;
};

/// A chunk's time for one batch.
struct ChunkSeconds {
  double forward = 0;
  double backward = 0;
  double update = 0;
  double reduce = 0;

  [[nodiscard]] double total() const { return forward + backward + update + reduce; }
};

/// One timed run of a cut.
struct Timing {
  double step_seconds = 0;
  std::vector<ChunkSeconds> chunks{};
};

/// What a profile predicts for one cut.
struct CostEstimate {
  struct Stage {
    /// How long it is busy for each batch.
    double seconds = 0;
    /// The most that its tensors take at once.
    double bytes = 0;
  };

  /// The step time: from one batch's result to the next one's, in the steady state.
  double step_seconds = 0;
  std::vector<ChunkSeconds> chunks{};
  std::vector<Stage> stages{};
  /// Whether every stage stays within its memory limit.
  bool fits = true;
  /// The step time if every stage had a device to itself.
  double unshared_step_seconds = 0;

  /// What cuts are ranked by. On one shared device all have the same step time, yet an even cut
  /// leaves the device most to overlap.
  [[nodiscard]] double score() const { return 0.95 * step_seconds + 0.05 * unshared_step_seconds; }

  /// The share of the stages' time in which they are busy.
  [[nodiscard]] double efficiency() const;
};

}  // namespace millrace
