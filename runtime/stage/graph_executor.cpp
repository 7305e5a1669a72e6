#include "runtime/stage/graph_executor.h"

#include <ATen/Context.h>

#include <algorithm>

#include "runtime/model/autograd.h"
#include "runtime/model/run.h"
#include "runtime/util/errors.h"

namespace millrace {
namespace {

constexpr const char* kOnCpu = "it is on the CPU";

void copy_into_graph(const Tensors& fixed, const Tensors& fresh) {
  for (std::size_t i = 0; i < fixed.size(); ++i) {
    if (fixed[i].defined()) {
      // Unseen by autograd: the tape has saved this memory, and is meant to see the change.
      fixed[i].variable_data().copy_(fresh[i]);
    }
  }
}

}  // namespace

/// Both passes as graphs, for one micro-batch in flight. A graph knows only addresses, so each
/// micro-batch that is in flight at once, and each version of the weights, needs its own. Whatever
/// goes in or out is copied: no other stream ever sees a graph's memory.
class GraphExecutor::GraphedPass final : public Activations {
 public:
  GraphedPass(GraphExecutor& owner, Microbatch sample)
      : owner_(owner), weights_(sample.weights.get()) {
    input_ = sample.input.tensors = cloned(sample.input.tensors);
    target_ = sample.target.tensors = cloned(sample.target.tensors);
    owner.generators_.lend_to([&] {
      forward_ = owner.stream_.capture([&] { captured_ = owner.eager_.forward(sample); },
                                       owner.generators_.all());
    });
    if (sample.trains) {
      capture_backward();
    }
  }

  [[nodiscard]] const Tensors* weights() const { return weights_; }

  /// The indices of the parameters that get a gradient.
  [[nodiscard]] const std::vector<int>& parameters() const { return parameters_; }

  ForwardPass replay_forward(const Microbatch& microbatch) {
    copy_into_graph(input_, microbatch.input.tensors);
    copy_into_graph(target_, microbatch.target.tensors);
    forward_->replay();
    const auto& [packing, tensors] = captured_.output;
    const Packed output = microbatch.wants_output ? Packed{packing, cloned(tensors)} : Packed();
    const Tensors numbers = cloned({captured_.loss, captured_.metric});
    return {output, numbers[0], numbers[1]};
  }

  Tensors backward(Tensors gradients, Collect collect) override {
    if (std::ranges::equal(gradients, seeds_, {}, &at::Tensor::defined, &at::Tensor::defined)) {
      ++owner_.replays_;
      copy_into_graph(seeds_, gradients);
      backward_->replay();
      collect(parameters_, weight_gradients_);
      return cloned(input_gradients_);
    }
    if (owner_.generators_.used_by_attention) {
      throw Error(
          "some of the stage's outputs got no gradient, which a CUDA graph of attention with "
          "dropout does not allow; drop the unused output, or turn the graphs off");
    }
    owner_.note_obstacle("some of its outputs got no gradient");
    return tape().backward(std::move(gradients), collect);
  }

  [[nodiscard]] const Tensors& outputs() const override { return tape().outputs(); }
  [[nodiscard]] Tensors stray_leaves() const override { return tape().stray_leaves(); }

  // A schedule that calls these gets no graphs.
  Tensors backward_input(Tensors /*gradients*/) override { TORCH_INTERNAL_ASSERT(false); }
  void backward_weights(Collect /*collect*/) override { TORCH_INTERNAL_ASSERT(false); }

 private:
  /// It sees the activations of the latest replay.
  [[nodiscard]] Tape& tape() const { return dynamic_cast<Tape&>(*captured_.activations); }

  void capture_backward() {
    tape().retain_graph();
    seeds_ = unit_seeds(outputs());
    const auto collect = [&](std::span<const int> parameters, Tensors gradients) {
      for (std::size_t i = 0; i < gradients.size(); ++i) {
        if (gradients[i].defined()) {
          parameters_.push_back(parameters[i]);
          weight_gradients_.push_back(std::move(gradients[i]));
        }
      }
    };
    backward_ =
        owner_.stream_.capture([&] { input_gradients_ = tape().backward(seeds_, collect); }, {});
  }

  GraphExecutor& owner_;
  const Tensors* weights_;
  Tensors input_;
  Tensors target_;
  ForwardPass captured_;
  Tensors seeds_;
  Tensors input_gradients_;
  std::vector<int> parameters_;
  Tensors weight_gradients_;
  std::unique_ptr<Graph> forward_;
  std::unique_ptr<Graph> backward_;
};

const char* graph_obstacle_in(const Options& options) {
  if (!options.loss) {
    return nullptr;
  }
  if (options.recompute) {
    return "a graph keeps its activations, which recomputation is meant to drop";
  }
  if (options.max_unlabelled > 0) {
    return "a pass that waits for its label is not captured";
  }
  if (find_schedule(options.schedule).splits_backward) {
    return "a split backward pass is not captured";
  }
  return options.on_nonfinite == OnNonFinite::skip
             ? "skipping a batch needs the host's verdict on each step"
             : nullptr;
}

GraphExecutor::GraphExecutor(const ChunkSpec& spec, ChunkState& state, StageOptimizer& optimizer,
                             Stream& stream)
    : spec_(spec),
      state_(state),
      optimizer_(optimizer),
      stream_(stream),
      eager_(spec, state, optimizer.stash()),
      generators_(spec.memory) {}

void GraphExecutor::attach() {
  // The graphs' tapes point into the eager executor's segments.
  if (!has_recording()) {
    eager_.attach();
  }
  frozen_settings_ = frozen_settings();
}

ForwardPass GraphExecutor::forward(const Microbatch& microbatch) {
  const std::shared_ptr<GraphedPass> graphed = pass_for(microbatch);
  if (!graphed) {
    return eager_.forward(microbatch);
  }
  ++replays_;
  generators_.seed(microbatch.rng);
  ForwardPass pass = graphed->replay_forward(microbatch);
  pass.activations = graphed;
  return pass;
}

std::shared_ptr<GraphExecutor::GraphedPass> GraphExecutor::pass_for(const Microbatch& microbatch) {
  if (!has_recording() || microbatch.before_loss || microbatch.trains != sample_->trains ||
      microbatch.has_loss != sample_->has_loss) {
    return nullptr;
  }
  if (!is_like(microbatch.input, sample_->input) || !is_like(microbatch.target, sample_->target)) {
    note_obstacle("a micro-batch had another shape than the first since the last drain");
    return nullptr;
  }
  const auto found = std::ranges::find_if(passes_, [&](const std::shared_ptr<GraphedPass>& pass) {
    return pass.use_count() == 1 && pass->weights() == microbatch.weights.get();
  });
  return found == passes_.end() ? nullptr : *found;
}

Packed GraphExecutor::record(const Microbatch& sample, int microbatches) {
  if (!sample_ || !is_like(sample.input, sample_->input) ||
      !is_like(sample.target, sample_->target)) {
    const std::lock_guard lock(capture_mutex());
    drop_recording();
    optimizer_.restart();
    const Packed output =
        sample.input.tensors.empty() ? Packed() : try_capture(sample, microbatches);
    sample_ = sample;
    sample_output_ = spec_.is_last() ? Packed() : output;
  }
  return sample_output_;
}

Packed GraphExecutor::try_capture(const Microbatch& sample, int microbatches) {
  const bool on_gpu = !stream_.device().is_cpu();
  optimizer_.stash().bind(nullptr);
  const Tensors buffers = cloned(state_.buffers());
  // A layer may change its own weight.
  Tensors weights;
  Packed output;
  try {
    weights = cloned(state_.data());
    // The first run also lets the libraries choose their kernels and make their workspaces.
    output = warm_up(sample, sample.trains && on_gpu);
    if (const char* obstacle = on_gpu ? graph_obstacle_in(spec_.options) : kOnCpu) {
      throw Error(obstacle);
    }
    const auto is_elsewhere = [&](const at::Tensor& each) { return each.device() != spec_.memory; };
    if (std::ranges::any_of(sample.input.tensors, is_elsewhere) ||
        std::ranges::any_of(output.tensors, is_elsewhere)) {
      throw Error("it takes or gives a tensor on the CPU, whose numbers a graph would freeze");
    }
    capture(sample, microbatches);
    ++captures_;
  } catch (const FatalCaptureError&) {
    throw;
  } catch (const LayerFailure& failure) {
    passes_.clear();
    note_obstacle("layer '" + failure.layer + "' cannot be captured: " + failure.what());
  } catch (...) {
    passes_.clear();
    note_obstacle(message_of(std::current_exception()));
  }

  optimizer_.stash().bind(nullptr);
  if (!has_recording()) {
    drop_recording();
    optimizer_.restart();
  }
  state_.restore_buffers(buffers);
  for (std::size_t i = 0; i < weights.size(); ++i) {
    state_.data()[i].copy_(weights[i]);
  }
  stream_.synchronize();
  return output;
}

Packed GraphExecutor::warm_up(Microbatch sample, bool differentiates) {
  sample.input.tensors = cloned(sample.input.tensors);
  const ForwardPass pass = eager_.forward(sample);
  if (differentiates) {
    pass.activations->backward(unit_seeds(pass.activations->outputs()),
                               [](auto /*parameters*/, const Tensors& /*gradients*/) {});
  }
  return {pass.output.packing, cloned(pass.output.tensors)};
}

void GraphExecutor::capture(Microbatch sample, int microbatches) {
  generators_.lend_to([&] { stream_.forbid_waits([&] { warm_up(sample, sample.trains); }); });
  if (state_.buffers_move()) {
    throw Error("a layer gives its buffer new memory");
  }
  if (!sample.trains) {
    passes_.push_back(std::make_shared<GraphedPass>(*this, sample));
    return;
  }

  const int in_flight = spec_.schedule->activations(spec_.topology, spec_.stage(), microbatches);
  // One more version keeps the prediction while a batch's later micro-batches need none.
  const int spare = in_flight > 1 && microbatches >= in_flight ? 1 : 0;
  const int count = spec_.schedule->exact ? std::min(in_flight, microbatches) : in_flight + spare;
  for (const WeightStash::Version& version : optimizer_.stash().reserve(count)) {
    sample.weights = version;
    optimizer_.stash().bind(version.get());
    passes_.push_back(std::make_shared<GraphedPass>(*this, sample));
  }
  optimizer_.capture_update(stream_, passes_.front()->parameters());
}

std::vector<bool> GraphExecutor::frozen_settings() const {
  std::vector<bool> settings = Modes(spec_.layers()).flags();
  const at::Context& context = at::globalContext();
  for (const at::Float32Op op : {at::Float32Op::MATMUL, at::Float32Op::CONV, at::Float32Op::RNN}) {
    settings.push_back(context.float32Precision(at::Float32Backend::CUDA, op) ==
                       at::Float32Precision::TF32);
  }
  settings.push_back(context.deterministicCuDNN() || context.deterministicAlgorithms());
  return settings;
}

bool GraphExecutor::is_recording_stale() const {
  return has_recording() && !(state_.is_as_given_back() && frozen_settings() == frozen_settings_);
}

void GraphExecutor::drop_recording() {
  sample_.reset();
  sample_output_ = {};
  passes_.clear();
  generators_ = GraphGenerators(spec_.memory);
  optimizer_.release();
}

void GraphExecutor::note_obstacle(const std::string& obstacle) {
  const std::lock_guard lock(obstacle_mutex_);
  if (obstacle_.empty()) {
    obstacle_ = obstacle;
  }
}

void GraphExecutor::report(StageStats& stats) const {
  stats.replays += replays_ + optimizer_.replayed_updates();
  stats.captures = std::max<std::int64_t>(stats.captures, captures_);
  const std::lock_guard lock(obstacle_mutex_);
  if (stats.graph_obstacle.empty()) {
    stats.graph_obstacle = stream_.device().is_cpu() ? kOnCpu : obstacle_;
  }
}

}  // namespace millrace
