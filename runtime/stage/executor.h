#pragma once

#include <millrace/pipeline.h>

#include <functional>
#include <memory>

#include "runtime/model/random.h"
#include "runtime/stage/weight_stash.h"

namespace millrace {

/// What one forward pass through a chunk runs on.
struct Microbatch {
  Packed input{};
  Packed target{};
  /// The executor fills in the layer.
  RngKey rng{};
  /// The caller keeps this version alive until the backward pass has run.
  WeightStash::Version weights{};
  /// Whether a backward pass may follow.
  bool trains = false;
  /// Whether the pass ends in the loss, which only one through the last chunk can.
  bool has_loss = false;
  /// Whether a pass that has the loss also has the options' metric.
  bool has_metric = true;
  /// If false, the executor may leave the output out.
  bool wants_output = true;
  /// Gets to see what the loss will see. With this hook, the loss runs eagerly.
  std::function<void(const Value& output, const Value& target)> before_loss{};
};

/// What a forward pass has saved for its backward pass. `backward`, or else its two halves in turn,
/// use it up. All three throw LayerFailure.
class Activations {
 public:
  /// Gets the indices of some parameters in the ChunkState, and their gradients.
  using Collect = c10::function_ref<void(std::span<const int>, Tensors)>;

  virtual ~Activations() = default;

  /// What a backward pass takes gradients for: the loss if there is one, else the output.
  [[nodiscard]] virtual const Tensors& outputs() const = 0;

  // These two return the gradients of the input.
  virtual Tensors backward(Tensors gradients, Collect collect) = 0;
  virtual Tensors backward_input(Tensors gradients) = 0;

  virtual void backward_weights(Collect collect) = 0;

  /// Tensors that the layers used and that want a gradient, but that are none of their parameters.
  [[nodiscard]] virtual Tensors stray_leaves() const = 0;
};

struct ForwardPass {
  Packed output{};
  // Undefined where there is none.
  at::Tensor loss{};
  at::Tensor metric{};
  std::shared_ptr<Activations> activations{};
};

/// Runs one chunk's passes. What to run, recomputation and skipping are decided above it, in Chunk.
/// Only `report` may be called from another thread than the one that has the chunk at the time.
class StageExecutor {
 public:
  virtual ~StageExecutor() = default;

  /// Call it whenever the ChunkState has taken the layers over, and before any pass.
  virtual void attach() = 0;

  /// Runs the layers, and the loss and metric if asked to. Throws LayerFailure, or Error.
  virtual ForwardPass forward(const Microbatch& microbatch) = 0;

  /// Adds its own counts.
  virtual void report(StageStats& /*stats*/) const {}

  // The rest is for an executor that records the passes once, for fixed shapes and addresses.

  /// Records them for batches of that many micro-batches like `sample`, and changes no weight or
  /// buffer. Returns a sample for the next chunk, which is empty if the layers have failed.
  virtual Packed record(const Microbatch& /*sample*/, int /*microbatches*/) { return {}; }

  /// While this is true, the weights and buffers must keep their memory.
  [[nodiscard]] virtual bool has_recording() const { return false; }

  /// Whether the user has changed the layers, since the last drain, in a way that rules it out.
  [[nodiscard]] virtual bool is_recording_stale() const { return false; }

  /// Frees memory. Unless it has a recording, call it whenever the user gets the layers back.
  virtual void drop_recording() {}
};

}  // namespace millrace
