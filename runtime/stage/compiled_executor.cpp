#include "runtime/stage/compiled_executor.h"

#include <millrace/error.h>

#include <fmt/format.h>

#include <algorithm>

#include "runtime/compile/execution.h"
#include "runtime/kernels/own_kernels.h"
#include "runtime/model/autograd.h"
#include "runtime/model/run.h"
#include "runtime/util/errors.h"

namespace millrace {
namespace {

/// Each costs a trial pass, which never pays if shapes do not come again.
constexpr std::size_t kMostCompilations = 64;

/// Why layers cannot be compiled on that device and under these options, or else nothing.
std::string compile_obstacle_in(std::span<const Layer> layers, const Options& options,
                                at::Device device) {
  if (!device.is_cpu()) {
    return "only CPU stages are compiled";
  }
  if (!options.compile || !options.own_kernels || options.cuda_graphs) {
    return "the options turn compiling off";
  }
  if (!OwnKernels::available()) {
    return "millrace has no kernels for this processor and this libtorch";
  }
  for (const Layer& layer : layers) {
    for (const auto& [name, parameter] : layer.parameters) {
      if (has_hooks(parameter)) {
        return fmt::format("'{}' has a hook for its gradient", name);
      }
    }
  }
  const auto dynamic = std::ranges::find(layers, false, &Layer::is_static);
  return dynamic == layers.end()
             ? ""
             : fmt::format("layer '{}' is not known to do the same for every batch of a shape",
                           dynamic->name);
}

}  // namespace

/// One micro-batch in the compiled passes, with the tape of its loss if that has run eagerly.
class CompiledExecutor::CompiledPass final : public Activations, compile::GradientSums {
 public:
  CompiledPass(CompiledExecutor& executor, const Compilation& compilation)
      : executor_(executor),
        compilation_(compilation),
        execution_(compilation.executable, executor.workspace_) {}

  ForwardPass forward(const Microbatch& microbatch) {
    const auto weight = [&](int parameter) -> const at::Tensor& {
      const int position = microbatch.weights ? executor_.positions_in_version_[parameter] : -1;
      return position < 0 ? state().data()[parameter] : (*microbatch.weights)[position];
    };
    ForwardPass pass{.output = {.packing = compilation_.output}};
    Tensors& results = pass.output.tensors = naming_the_layer([&] {
      return execution_.forward(joined(microbatch.input.tensors, microbatch.target.tensors), weight,
                                state().buffers(), microbatch.rng);
    });
    if (compilation_.has_loss) {
      pass.loss = results.back();
      results.pop_back();
      outputs_ = {pass.loss.tensor_data().set_requires_grad(compilation_.loss_has_gradient)};
    } else {
      outputs_ = detached(results);
      for (std::size_t i = 0; i < outputs_.size(); ++i) {
        outputs_[i].set_requires_grad(compilation_.output.requires_grad[i]);
      }
    }
    if (results.size() > 1) {
      // Inputs that are passed on overlap as they did when they came.
      pass.output.packing.overlapping = pack(unpack(pass.output)).packing.overlapping;
    }
    if (microbatch.has_loss && !compilation_.has_loss) {
      pass = executor_.eager_.score(pass.output, microbatch);
      loss_tape_ = pass.activations;
    }
    return pass;
  }

  [[nodiscard]] const Tensors& outputs() const override {
    return loss_tape_ ? loss_tape_->outputs() : outputs_;
  }

  Tensors backward(Tensors gradients, Collect collect) override {
    gradients = backward_input(std::move(gradients));
    backward_weights(collect);
    return gradients;
  }

  Tensors backward_input(Tensors gradients) override {
    if (loss_tape_) {
      gradients = loss_tape_->backward(std::move(gradients), [&](auto parameters, Tensors found) {
        executor_.sums_.add(parameters, std::move(found), state().data());
      });
    } else if (compilation_.has_loss) {
      gradients.insert(gradients.begin(), compilation_.output.requires_grad.size(), {});
    }
    return naming_the_layer(
        [&] { return execution_.backward(gradients, state().buffers(), *this); });
  }

  void backward_weights(Collect collect) override {
    execution_.finish_backward(state().buffers(), *this);
    Tensors sums;
    for (const int parameter : compilation_.parameters_with_gradients) {
      sums.push_back(executor_.sums_.sums()[parameter]);
    }
    collect(compilation_.parameters_with_gradients, std::move(sums));
  }

  [[nodiscard]] Tensors stray_leaves() const override {
    return joined(compilation_.stray_leaves, loss_tape_ ? loss_tape_->stray_leaves() : Tensors());
  }

 private:
  Sum open(int parameter) override {
    const bool has_terms = executor_.sums_.sums()[parameter].defined();
    return {executor_.sums_.open(parameter, state().data()[parameter]), has_terms};
  }

  [[nodiscard]] const ChunkState& state() const { return executor_.state_; }

  /// Throws as the eager passes do.
  Tensors naming_the_layer(c10::function_ref<Tensors()> work) const {
    try {
      return work();
    } catch (...) {
      const std::span<const Layer> model = executor_.spec_.model;
      const int layer = execution_.failed_layer();
      if (layer == std::ssize(model)) {
        throw_loss_failure();
      }
      if (layer < 0) {
        throw;
      }
      throw LayerFailure(model[layer].name, message_of(std::current_exception()));
    }
  }

  CompiledExecutor& executor_;
  const Compilation& compilation_;
  compile::Execution execution_;
  Tensors outputs_;
  std::shared_ptr<Activations> loss_tape_;
};

CompiledExecutor::CompiledExecutor(const ChunkSpec& spec, ChunkState& state, WeightStash& stash,
                                   Gradients& sums, at::Device device, Compilations* shared)
    : spec_(spec),
      state_(state),
      stash_(stash),
      sums_(sums),
      eager_(spec, state, stash),
      device_(device),
      compilations_(shared != nullptr ? *shared : own_compilations_),
      obstacle_(compile_obstacle_in(spec.layers(), spec.options, device)) {}

void CompiledExecutor::attach() {
  eager_.attach();
  const std::string obstacle = compile_obstacle_in(spec_.layers(), spec_.options, device_);
  may_compile_ = obstacle.empty();
  note_obstacle(obstacle);
  positions_in_version_.clear();
  for (const at::Tensor& leaf : state_.leaves()) {
    positions_in_version_.push_back(stash_.position_of(leaf));
  }
}

void CompiledExecutor::drop_recording() {
  workspace_.release();
  for (auto& [key, compilation] : compilations_) {
    compilation.is_in_doubt = compilation.executable != nullptr;
  }
}

ForwardPass CompiledExecutor::forward(const Microbatch& microbatch) {
  const Compilation* const compilation = prepare(microbatch);
  if (compilation == nullptr) {
    return eager_.forward(microbatch);
  }
  const auto activations = std::make_shared<CompiledPass>(*this, *compilation);
  ForwardPass pass = activations->forward(microbatch);
  pass.activations = activations;
  if (compilation->has_loss && microbatch.has_metric && spec_.options.metric) {
    const Autocast autocast(at::kCPU, spec_.options.autocast_bfloat16);
    pass.metric = run_metric(spec_.options.metric, unpack(pass.output), unpack(microbatch.target));
  }
  ++compiled_passes_;
  return pass;
}

bool CompiledExecutor::compiles_loss(const Microbatch& microbatch) const {
  // One without a weight has to show what it sees, for a check on the first micro-batches.
  return microbatch.has_loss && spec_.options.loss.is_static() && spec_.options.loss.weight();
}

bool CompiledExecutor::returns_output(const Microbatch& microbatch) const {
  return microbatch.wants_output || spec_.options.metric || !compiles_loss(microbatch);
}

void CompiledExecutor::find_key(const Microbatch& microbatch) {
  key_ = {microbatch.trains, compiles_loss(microbatch), returns_output(microbatch)};
  const auto add = [&](const auto& numbers) {
    key_.push_back(std::ssize(numbers));
    key_.insert(key_.end(), numbers.begin(), numbers.end());
  };
  for (const Packed* packed : {&microbatch.input, &microbatch.target}) {
    key_.push_back(static_cast<int>(packed->packing.form));
    add(packed->packing.places);
    add(packed->packing.requires_grad);
    add(packed->packing.overlapping);
    for (const at::Tensor& tensor : packed->tensors) {
      const bool is_plain = compile::is_plain(tensor);
      key_.push_back(is_plain ? static_cast<int>(tensor.scalar_type()) : -1);
      if (is_plain) {
        add(tensor.sizes());
        add(tensor.strides());
      }
    }
  }
  for (const Layer& layer : spec_.layers()) {
    std::ranges::transform(layer.modes, std::back_inserter(key_), &TrainingMode::is_training);
  }
  std::ranges::transform(state_.leaves(), std::back_inserter(key_), &at::Tensor::defined);
}

const Compilation* CompiledExecutor::prepare(const Microbatch& microbatch) {
  if (!may_compile_) {
    return nullptr;
  }
  find_key(microbatch);
  if (compilations_.size() >= kMostCompilations && !compilations_.contains(key_)) {
    note_obstacle(fmt::format("it has met more than {} shapes", kMostCompilations));
    return nullptr;
  }
  const auto [entry, is_new] = compilations_.try_emplace(key_);
  Compilation& compilation = entry->second;
  if (is_new || compilation.is_in_doubt) {
    // The trial needs about as much memory.
    workspace_.release();
    try {
      compilation = compile_by_trial(spec_, state_, eager_,
                                     {.input = microbatch.input,
                                      .target = microbatch.target,
                                      .rng = microbatch.rng,
                                      .trains = microbatch.trains,
                                      .has_loss = compiles_loss(microbatch),
                                      .has_metric = false,
                                      .wants_output = returns_output(microbatch)},
                                     compilation);
    } catch (const LayerFailure& failure) {
      compilation = {};
      note_obstacle(fmt::format("in layer '{}', {}", failure.layer, failure.what()));
    } catch (const std::exception&) {
      compilation = {};
      note_obstacle(message_of(std::current_exception()));
    }
  }
  return compilation.executable ? &compilation : nullptr;
}

void CompiledExecutor::touch_memory(const Compilation& compilation) {
  workspace_.touch(compilation.executable->memory.arena_bytes,
                   compilation.executable->memory.scratch_bytes);
  for (const int parameter : compilation.parameters_with_gradients) {
    sums_.open(parameter, state_.data()[parameter]).zero_();
  }
}

void CompiledExecutor::note_obstacle(const std::string& obstacle) {
  const std::lock_guard lock(obstacle_mutex_);
  obstacle_ = obstacle_.empty() ? obstacle : obstacle_;
}

void CompiledExecutor::report(StageStats& stats) const {
  stats.compiled_passes += compiled_passes_;
  const std::lock_guard lock(obstacle_mutex_);
  stats.compile_obstacle = stats.compile_obstacle.empty() ? obstacle_ : stats.compile_obstacle;
}

}  // namespace millrace
