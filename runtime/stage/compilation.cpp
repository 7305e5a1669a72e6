#include "runtime/stage/compilation.h"

#include <algorithm>

#include "runtime/compile/recorder.h"
#include "runtime/model/autograd.h"
#include "runtime/model/losses.h"

namespace millrace {
namespace {

using compile::Obstacle;
using compile::Recorder;
using compile::Role;

/// Copies with the same strides, even those with gaps or repeats.
Packed strided_copy_of(Packed packed) {
  for (at::Tensor& tensor : packed.tensors) {
    const std::int64_t length = compile::View::of(tensor).extent() / tensor.element_size();
    tensor = tensor.tensor_data()
                 .as_strided({length}, {1})
                 .clone()
                 .as_strided(tensor.sizes(), tensor.strides())
                 .tensor_data();
  }
  return packed;
}

void require_dense(const Microbatch& microbatch, const ChunkState& state) {
  if (!std::ranges::all_of(joined(microbatch.input.tensors, microbatch.target.tensors),
                           compile::is_plain)) {
    throw Obstacle("an input is not dense");
  }
  // The trial's copy of such a buffer would have other strides.
  if (!std::ranges::all_of(state.buffers(), [](const at::Tensor& buffer) {
        return compile::is_plain(buffer) && buffer.is_non_overlapping_and_dense();
      })) {
    throw Obstacle("a buffer is not dense");
  }
}

std::shared_ptr<Activations> record_forward(const ChunkSpec& spec, const ChunkState& state,
                                            EagerExecutor& eager, const Microbatch& trial,
                                            Recorder& recorder, Compilation& made) {
  recorder.declare(Role::input, joined(trial.input.tensors, trial.target.tensors));
  recorder.declare(Role::parameter, state.data());
  recorder.declare(Role::state, state.buffers());
  const Tensors buffers_before = detached(state.buffers());
  ForwardPass pass;
  recorder.watch([&] { pass = eager.forward(trial); });
  if (!std::ranges::equal(buffers_before, state.buffers(), &at::Tensor::is_alias_of)) {
    throw Obstacle("a layer gives its buffer new memory");
  }
  Tensors results;
  if (trial.wants_output) {
    results = pass.output.tensors;
    made.output = pass.output.packing;
  }
  if (trial.has_loss) {
    require_no_parameters_in_loss(pass.loss, unpack(pass.output), spec.model, state.leaves());
    results.push_back(pass.loss);
    made.has_loss = true;
    made.loss_has_gradient = pass.loss.requires_grad();
  }
  recorder.end_pass(results);
  made.fingerprint = recorder.fingerprint();
  return pass.activations;
}

void record_backward(const ChunkState& state, Activations& activations, Recorder& recorder,
                     Compilation& made) {
  made.stray_leaves = activations.stray_leaves();
  const Tensors seeds = unit_seeds(activations.outputs());
  // An output that comes before the loss gets no gradient.
  recorder.declare(Role::seed,
                   joined(Tensors(made.has_loss ? made.output.requires_grad.size() : 0), seeds));
  const auto collect = [&](std::span<const int> parameters, const Tensors& gradients) {
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      if (gradients[i].defined()) {
        recorder.add_gradient(parameters[i], state.data()[parameters[i]], gradients[i]);
        made.parameters_with_gradients.push_back(parameters[i]);
      }
    }
  };
  Tensors results;
  recorder.watch([&] { results = activations.backward(seeds, collect); });
  recorder.end_pass(results);
}

}  // namespace

Compilation compile_by_trial(const ChunkSpec& spec, const ChunkState& state, EagerExecutor& eager,
                             Microbatch trial, const Compilation& previous) {
  require_dense(trial, state);
  trial.input = strided_copy_of(trial.input);
  trial.target = strided_copy_of(trial.target);
  Compilation made;
  Recorder recorder;
  bool is_as_before = false;
  Tensors buffers = cloned(state.buffers());
  state.with_buffers(buffers, [&] {
    const auto activations = record_forward(spec, state, eager, trial, recorder, made);
    is_as_before = previous.executable && previous.fingerprint == made.fingerprint &&
                   !(trial.trains && recorder.has_run_without_autograd());
    if (trial.trains && !is_as_before) {
      record_backward(state, *activations, recorder, made);
    }
  });
  compile::Graph graph = recorder.finish();
  if (is_as_before) {
    made = previous;
    made.is_in_doubt = false;
  } else {
    made.executable = std::make_shared<const compile::Executable>(
        std::move(graph),
        compile::Executable::Settings{spec.channels_last, spec.schedule->splits_backward});
  }
  return made;
}

}  // namespace millrace
