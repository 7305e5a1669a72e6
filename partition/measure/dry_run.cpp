#include "partition/measure/dry_run.h"

#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <unordered_set>

#include "runtime/device/threads.h"
#include "runtime/kernels/huge_pages.h"
#include "runtime/kernels/own_kernels.h"
#include "runtime/model/run.h"
#include "runtime/util/interrupt.h"
#include "runtime/util/tensors.h"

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

LayerRun::LayerRun(const DryRun& dry_run, int layer, Packed input, const Packed& target)
    : spec_{.options = dry_run.options,
            .model = dry_run.layers,
            .first_layer = layer,
            .memory = dry_run.memory,
            .channels_last = dry_run.channels_last,
            // So that the halves of its backward pass can be timed.
            .schedule = &kZeroBubble},
      scratch_(spec_.layers(), spec_.memory, spec_.channels_last, deferred_in(spec_.model)),
      state_(spec_),
      sums_(state_.size()) {
  state_.place();
  // Only a real cut separates overlapping views, and there may be none before this layer.
  input.packing.overlapping.clear();
  const Loss& loss = spec_.options.loss;
  microbatch_ = {
      .input = std::move(input),
      .target = target,
      .trains = static_cast<bool>(loss),
      .has_loss = spec_.is_last() && loss && (!loss.needs_target() || !target.tensors.empty())};
  if (dry_run.compilations == nullptr) {
    executor_ = std::make_unique<EagerExecutor>(spec_, state_, no_versions_);
    executor_->attach();
    return;
  }
  auto compiled =
      std::make_unique<CompiledExecutor>(spec_, state_, no_versions_, sums_,
                                         dry_run.stream.device(), &dry_run.compilations->at(layer));
  compiled->attach();
  compilation_ = compiled->prepare(microbatch_);
  if (compilation_ != nullptr) {
    compiled->touch_memory(*compilation_);
  }
  executor_ = std::move(compiled);
}

void LayerRun::forward(bool checks_loss) {
  pass_ = executor_->forward(microbatch_);
  if (microbatch_.has_loss) {
    if (checks_loss) {
      require_no_parameters_in_loss(pass_.loss, unpack(pass_.output), spec_.model);
    }
    pass_.output = pack(pass_.loss);
  }
}

Tensors LayerRun::backward(const Tensors& seeds) {
  activations().backward(seeds, [&](std::span<const int> parameters, Tensors found) {
    sums_.add(parameters, std::move(found), state_.data());
  });
  std::vector<int> indices;
  for (const NamedTensor& parameter : trainable()) {
    indices.push_back(state_.index_of(parameter.tensor));
  }
  return sums_.remove(indices);
}

void DryRun::walk(c10::function_ref<void(LayerRun&)> visit) const {
  const OwnKernels kernels(options.own_kernels && stream.device().is_cpu());
  const HugePages huge_pages(options.own_kernels && stream.device().is_cpu());
  const Packed target = copied_to(sample.target, memory, /*channels_last=*/false);
  Modes modes(layers);
  modes.set_evaluating(!options.loss);
  const auto restore_modes = c10::make_scope_exit([&] { modes.set_evaluating(false); });

  Packed boundary = copied_to(sample.input, memory, channels_last);
  for (int layer = 0; layer < std::ssize(layers); ++layer) {
    throw_if_interrupted();
    if (options.on_planning) {
      options.on_planning(fmt::format("layer {} of {}", layer + 1, layers.size()));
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
    layer.backward(layer.seeds());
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
  std::atomic<bool> is_interrupted = false;
  std::packaged_task task([&] {
    const InterruptScope scope([&] { return is_interrupted.load(); });
    stream->run([&] { work(*stream); });
    stream->synchronize();
  });
  std::future<void> done = task.get_future();
  const std::jthread thread = start_compute_thread(threads, std::ref(task));
  while (done.wait_for(kInterruptInterval) != std::future_status::ready) {
    is_interrupted = InterruptScope::is_requested();
  }
  throw_if_interrupted();
  done.get();
}

ScratchState::ScratchState(std::span<const Layer> layers, at::Device memory, bool channels_last,
                           std::span<const Deferred> deferred) {
  const c10::InferenceMode normal_tensors(false);
  const auto copy_of = [&](const at::Tensor& parameter) {
    if (!is_placeholder(parameter)) {
      return placed(parameter, memory, channels_last, /*copy=*/true);
    }
    const auto found = std::ranges::find_if(
        deferred, [&](const Deferred& each) { return each.tensor.is_same(parameter); });
    return found == deferred.end() ? parameter.variable_data()
                                   : placed(found->make(), memory, channels_last, /*copy=*/false);
  };
  std::unordered_set<const void*> seen;
  // All copies first, so that running out of memory leaves the layers untouched.
  for (const Layer& layer : layers) {
    for (const NamedTensor& parameter : layer.parameters) {
      const at::Tensor& tensor = parameter.tensor;
      if (seen.insert(tensor.unsafeGetTensorImpl()).second) {
        swaps_.emplace_back(tensor, copy_of(tensor));
        if (tensor.requires_grad()) {
          trainable_.push_back(parameter);
        }
      }
    }
    for (const auto& [name, buffer] : layer.buffers) {
      if (seen.insert(buffer.unsafeGetTensorImpl()).second) {
        swaps_.emplace_back(
            buffer, buffer.variable_data().to(memory, buffer.scalar_type(), false, /*copy=*/true));
      }
    }
  }
  swap();
}

void ScratchState::swap() {
  const c10::InferenceMode normal_tensors(false);
  for (auto& [tensor, other] : swaps_) {
    tensor.set_data(std::exchange(other, tensor.variable_data()));
  }
}

}  // namespace millrace
