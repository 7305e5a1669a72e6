#include "partition/measure/dry_run.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include <algorithm>
#include <future>

#include "runtime/device/threads.h"
#include "runtime/kernels/own_kernels.h"
#include "runtime/model/autocast.h"
#include "runtime/model/placement.h"
#include "runtime/model/run.h"
#include "runtime/stage/graphed_pass.h"
#include "runtime/stage/updater.h"
#include "runtime/util/errors.h"

namespace millrace {
namespace {

Packed copied_to(const Value& value, at::Device memory, bool channels_last) {
  Packed packed = pack(value);
  for (at::Tensor& tensor : packed.tensors) {
    tensor = placed(tensor, memory, channels_last, /*copy=*/true);
  }
  packed.packing.requires_grad.assign(packed.tensors.size(), false);
  return packed;
}

}  // namespace

LayerRun::LayerRun(const DryRun& dry_run, const Layer& layer, const Packed& input,
                   const Value& target)
    : dry_run_(dry_run),
      layer_(layer),
      target_(target),
      state_({&layer, 1}, dry_run.memory, dry_run.channels_last),
      input_(start_graph(input)),
      inputs_(pack(input_.value).tensors) {}

void LayerRun::forward(bool checks_loss) {
  const Loss& loss = dry_run_.options.loss;
  const bool ends_in_loss =
      &layer_ == &dry_run_.layers.back() && loss && (!loss.needs_target() || !target_.empty());
  const Autocast autocast(dry_run_.memory.type(), dry_run_.options.autocast_bfloat16);
  const Value output = run_layer(layer_, input_.value, {});
  output_ = pack(ends_in_loss ? Value(run_loss(loss, output, target_, {})) : output);
  if (ends_in_loss && checks_loss) {
    require_no_parameters_in_loss(output_.tensors.front(), output, dry_run_.layers);
  }
}

Tensors LayerRun::seeds() const { return unit_seeds(output_.tensors); }

Tensors LayerRun::backward(const Tensors& seeds, Wanted wanted) const try {
  Tensors leaves;
  if (wanted != Wanted::input) {
    std::ranges::transform(trainable(), std::back_inserter(leaves), &NamedTensor::tensor);
  }
  const std::size_t weights = leaves.size();
  if (wanted != Wanted::weights) {
    std::ranges::copy(input_.leaves, std::back_inserter(leaves));
  }
  Tensors gradients = differentiate(output_.tensors, seeds, leaves, wanted != Wanted::all);
  for (std::size_t i = 0; i < weights; ++i) {
    if (gradients[i].defined()) {
      gradients[i] = conform(std::move(gradients[i]), leaves[i]);
    }
  }
  return gradients;
} catch (...) {
  throw LayerFailure(layer_.name, message_of(std::current_exception()));
}

void DryRun::walk(c10::function_ref<void(LayerRun&)> visit) const {
  const OwnKernels kernels(options.own_kernels && stream.device().is_cpu());
  const c10::AutoGradMode grad_mode(static_cast<bool>(options.loss));
  const Value target = unpack(copied_to(sample.target, memory, /*channels_last=*/false));
  Modes modes(layers);
  modes.set_evaluating(!options.loss);
  const auto restore_modes = c10::make_scope_exit([&] { modes.set_evaluating(false); });

  Packed boundary = copied_to(sample.input, memory, channels_last);
  for (const Layer& layer : layers) {
    if (options.on_planning) {
      options.on_planning(fmt::format("layer {} of {}", &layer - layers.data() + 1, layers.size()));
    }
    LayerRun current(*this, layer, boundary, target);
    visit(current);
    // Copies, so that nothing of this layer stays on the device through a view.
    boundary = {current.output().packing, cloned(current.output().tensors)};
  }
}

void DryRun::run() const {
  walk([](LayerRun& layer) {
    layer.forward(/*checks_loss=*/true);
    std::ignore = layer.backward(layer.seeds());
  });
}

Packed DryRun::predict() const {
  Options inference = options;
  inference.loss = {};
  Packed outputs;
  DryRun{layers, sample, inference, stream, memory, channels_last}.walk([&](LayerRun& layer) {
    layer.forward();
    outputs = layer.output();
  });
  return outputs;
}

Scored DryRun::scored() const {
  return {unpack(predict()), unpack(copied_to(sample.target, memory, /*channels_last=*/false))};
}

void run_as_a_stage(Backend& backend, at::Device device, int threads,
                    c10::function_ref<void(Stream&)> work) {
  const std::unique_ptr<Stream> stream = backend.new_stream(device, Backend::Purpose::compute);
  std::packaged_task task([&] {
    stream->run([&] { work(*stream); });
    stream->synchronize();
  });
  start_compute_thread(threads, std::ref(task)).join();
  task.get_future().get();
}

}  // namespace millrace
