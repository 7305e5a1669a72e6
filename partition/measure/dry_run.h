#pragma once

#include <millrace/options.h>

#include <span>
#include <utility>
#include <vector>

#include "runtime/device/backend.h"
#include "runtime/model/autograd.h"
#include "runtime/model/deferred.h"
#include "runtime/model/layers.h"
#include "runtime/model/losses.h"
#include "runtime/stage/compiled_executor.h"

namespace millrace {

/// Points some layers' parameters and buffers at copies on a device, for as long as it lives.
class ScratchState {
 public:
  /// A placeholder is made from its source in `deferred`, and otherwise stays one.
  ScratchState(std::span<const Layer> layers, at::Device memory, bool channels_last,
               std::span<const Deferred> deferred = {});
  ~ScratchState() { swap(); }
  ScratchState(const ScratchState&) = delete;
  ScratchState& operator=(const ScratchState&) = delete;

  /// Each once.
  [[nodiscard]] const std::vector<NamedTensor>& trainable() const { return trainable_; }

 private:
  void swap();

  std::vector<NamedTensor> trainable_;
  /// Each tensor, with the memory that it does not have at present.
  std::vector<std::pair<at::Tensor, at::Tensor>> swaps_;
};

class LayerRun;

/// Runs a model on a sample, one layer at a time and on copies of that layer's state. The model is
/// left as it was, and never has to fit on the device as a whole.
///
/// Its functions throw LayerFailure, or Error if the loss fails.
struct DryRun {
  std::span<const Layer> layers;
  const Batch& sample;
  const Options& options;
  Stream& stream;
  at::Device memory;
  bool channels_last = false;
  /// Unless this is null, the layers run compiled where a stage's would. It has an entry for each.
  std::vector<Compilations>* compilations = nullptr;

  /// `visit` gets each layer in turn, and must run it forward.
  void walk(c10::function_ref<void(LayerRun&)> visit) const;
  /// Forward, and with a loss also backward.
  void run() const;
  /// The outputs in eval mode.
  [[nodiscard]] Packed predict() const;
  /// The same with the target, both on the device.
  [[nodiscard]] Scored scored() const;
};

/// One layer on the device, as a chunk of its own in the executor that a stage uses. The loss
/// counts as part of the last layer.
class LayerRun {
 public:
  LayerRun(const DryRun& dry_run, int layer, Packed input, const Packed& target);

  /// With `checks_loss`, it throws Error if the loss has parameters of its own.
  void forward(bool checks_loss = false);

  /// Gradients to start the backward pass from.
  [[nodiscard]] Tensors seeds() const { return unit_seeds(pass_.activations->outputs()); }
  /// Returns the gradients of `trainable()`, as an update needs them.
  Tensors backward(const Tensors& seeds);
  [[nodiscard]] Activations& activations() const { return *pass_.activations; }

  /// Null if it runs eagerly.
  [[nodiscard]] const Compilation* compilation() const { return compilation_; }
  [[nodiscard]] const Layer& layer() const { return spec_.layers().front(); }
  [[nodiscard]] const std::vector<NamedTensor>& trainable() const { return scratch_.trainable(); }
  [[nodiscard]] const Tensors& inputs() const { return microbatch_.input.tensors; }
  /// The loss, if there is one.
  [[nodiscard]] const Packed& output() const { return pass_.output; }

 private:
  const ChunkSpec spec_;
  const ScratchState scratch_;
  ChunkState state_;
  WeightStash no_versions_;
  Gradients sums_;
  std::unique_ptr<StageExecutor> executor_;
  const Compilation* compilation_ = nullptr;
  Microbatch microbatch_;
  ForwardPass pass_;
};

/// Runs `work` as a stage would run the layers: on a stream and a thread of its own, with that many
/// compute threads, and with none of the caller's thread-local modes.
void run_as_a_stage(Backend& backend, at::Device device, int threads,
                    c10::function_ref<void(Stream&)> work);

}  // namespace millrace
