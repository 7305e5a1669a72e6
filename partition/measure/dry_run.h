#pragma once

#include <millrace/options.h>

#include <span>
#include <vector>

#include "partition/measure/scratch_state.h"
#include "runtime/device/backend.h"
#include "runtime/model/autograd.h"
#include "runtime/model/loss_checks.h"

namespace millrace {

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

  /// `visit` gets each layer in turn, and must run it forward.
  void walk(c10::function_ref<void(LayerRun&)> visit) const;
  /// Forward, and with a loss also backward.
  void run() const;
  /// The outputs in eval mode.
  [[nodiscard]] Packed predict() const;
  /// The same with the target, both on the device.
  [[nodiscard]] Scored scored() const;
};

/// One layer on the device, with its input. The loss counts as part of the last layer.
class LayerRun {
 public:
  enum class Wanted : std::uint8_t { all, input, weights };

  LayerRun(const DryRun& dry_run, const Layer& layer, const Packed& input, const Value& target);

  void forward(bool checks_loss = false);
  /// Gradients to start the backward pass from.
  [[nodiscard]] Tensors seeds() const;
  /// The weights' gradients come first, as an update needs them. Only `all` uses the graph up.
  [[nodiscard]] Tensors backward(const Tensors& seeds, Wanted wanted = Wanted::all) const;

  [[nodiscard]] const Layer& layer() const { return layer_; }
  [[nodiscard]] const std::vector<NamedTensor>& trainable() const { return state_.trainable(); }
  /// The very tensors that the layer gets.
  [[nodiscard]] const Tensors& inputs() const { return inputs_; }
  [[nodiscard]] const Packed& output() const { return output_; }

 private:
  const DryRun& dry_run_;
  const Layer& layer_;
  const Value& target_;
  ScratchState state_;
  AutogradInput input_;
  Tensors inputs_;
  Packed output_;
};

/// Runs `work` as a stage would run the layers: on a stream and a thread of its own, with that many
/// compute threads, and with none of the caller's thread-local modes.
void run_as_a_stage(Backend& backend, at::Device device, int threads,
                    c10::function_ref<void(Stream&)> work);

}  // namespace millrace
