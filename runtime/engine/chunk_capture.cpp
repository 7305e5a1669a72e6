// The part of a Chunk that makes and finds its graphs.

#include <millrace/error.h>

#include <ATen/Context.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "runtime/device/ruined_capture.h"
#include "runtime/engine/chunk.h"
#include "runtime/model/run.h"
#include "runtime/util/errors.h"

namespace millrace {
namespace {

constexpr const char* kOnCpu = "it is on the CPU";

}  // namespace

std::vector<bool> Chunk::graph_modes() const {
  std::vector<bool> modes = Modes(layers_).flags();
  const at::Context& context = at::globalContext();
  for (const at::Float32Op op : {at::Float32Op::MATMUL, at::Float32Op::CONV, at::Float32Op::RNN}) {
    modes.push_back(context.float32Precision(at::Float32Backend::CUDA, op) ==
                    at::Float32Precision::TF32);
  }
  modes.push_back(context.deterministicCuDNN() || context.deterministicAlgorithms());
  return modes;
}

void Chunk::drop_stale_graphs() {
  if (!replays_.empty() && !(state_.is_as_given_back() && graph_modes() == graph_modes_)) {
    drop_graphs();
  }
}

void Chunk::drop_graphs() {
  sample_.reset();
  replays_.clear();
  generators_ = GraphGenerators(memory_);
  learner_.drop_graphs();
}

Messages Chunk::capture(const Job& job, const Messages& in) {
  Sample sample{in.front().packed(), target_in(in)};
  if (!sample_ || !is_like(sample.input, sample_->input) ||
      !is_like(sample.target, sample_->target)) {
    const std::lock_guard lock(capture_mutex());
    drop_graphs();
    learner_.restart();
    if (!sample.input.tensors.empty()) {
      sample.output = try_capture(job, sample.input, sample.target);
    }
    if (is_last()) {
      sample.output = {};
    }
    sample_ = std::move(sample);
  }
  return is_last() ? Messages() : Messages{Message::of(sample_->output)};
}

Packed Chunk::try_capture(const Job& job, const Packed& input, const Packed& target) {
  const bool trains = job.has_loss;
  const bool on_gpu = !stream_.device().is_cpu();
  const c10::AutoGradMode grad_mode(trains);
  learner_.versions().bind(nullptr);
  const Tensors buffers = cloned(state_.buffers());
  // A layer may change its own weight.
  Tensors weights;

  Packed output;
  try {
    weights = cloned(state_.data());
    // The first run also lets the libraries choose their kernels and make their workspaces.
    output = warm_up(job, input, target, trains && on_gpu);
    if (const char* obstacle = on_gpu ? graph_obstacle_in(blueprint_.options) : kOnCpu) {
      throw Error(obstacle);
    }
    const auto is_elsewhere = [&](const at::Tensor& tensor) { return tensor.device() != memory_; };
    if (std::ranges::any_of(input.tensors, is_elsewhere) ||
        std::ranges::any_of(output.tensors, is_elsewhere)) {
      throw Error("it takes or gives a tensor on the CPU, whose numbers a graph would freeze");
    }
    capture_graphs(job, input, target);
    ++captures_;
  } catch (const RuinedCapture&) {
    throw;
  } catch (const LayerFailure& failure) {
    replays_.clear();
    note_obstacle("layer '" + failure.layer + "' cannot be captured: " + failure.what());
  } catch (...) {
    replays_.clear();
    note_obstacle(message_of(std::current_exception()));
  }
  learner_.versions().bind(nullptr);
  if (replays_.empty()) {
    drop_graphs();
    learner_.restart();
  }
  state_.restore_buffers(buffers);
  for (std::size_t i = 0; i < weights.size(); ++i) {
    state_.data()[i].copy_(weights[i]);
  }
  stream_.synchronize();
  return output;
}

Packed Chunk::warm_up(const Job& job, const Packed& input, const Packed& target,
                      bool differentiates) {
  Outcome outcome;
  Tape tape =
      run_layers({index_}, job, {input.packing, cloned(input.tensors)}, unpack(target), outcome);
  if (differentiates) {
    refuse_unregistered_parameters(tape);
    tape.backward(unit_seeds(tape.outputs()),
                  [](auto /*parameters*/, const Tensors& /*gradients*/) {});
  }
  return {outcome.packed.packing, cloned(outcome.packed.tensors)};
}

void Chunk::capture_graphs(const Job& job, const Packed& input, const Packed& target) {
  const bool trains = job.has_loss;
  generators_.lend_to([&] { stream_.forbid_waits([&] { warm_up(job, input, target, trains); }); });
  if (state_.buffers_move()) {
    throw Error("a layer gives its buffer new memory");
  }

  const Topology& topology = blueprint_.topology;
  const int microbatches =
      (static_cast<int>(job.shares.size()) + topology.replicas - 1) / topology.replicas;
  const int under_way =
      blueprint_.setup.schedule->activations(topology, topology.stage_of(index_), microbatches);
  // One more version keeps the prediction while a batch's later micro-batches need none.
  const int spare = under_way > 1 && microbatches >= under_way ? 1 : 0;
  const int count =
      trains ? (is_exact() ? std::min(under_way, microbatches) : under_way + spare) : 1;
  const auto forward = [&](const Packed& fixed_input, const Value& fixed_target, Outcome& outcome) {
    return run_layers({index_}, job, fixed_input, fixed_target, outcome);
  };
  for (const Versions::Version& version :
       trains ? learner_.versions().reserve(count) : std::vector<Versions::Version>(1)) {
    learner_.versions().bind(version);
    replays_.push_back(std::make_shared<Replay>(stream_, version.get(), input, target, generators_,
                                                forward, trains));
  }
  if (trains) {
    learner_.capture_update(stream_, replays_.front()->parameters());
  }
}

std::shared_ptr<Replay> Chunk::replay_for(const Work& work, const Job& job, const Messages& in,
                                          const void* version) {
  // A micro-batch in which nothing counts has no loss.
  if (replays_.empty() || checks_loss_of(job) ||
      (is_last() && job.has_loss && job.shares[microbatch_of(work, job)] == 0)) {
    return nullptr;
  }
  if (!is_like(in.front().packed(), sample_->input) || !is_like(target_in(in), sample_->target)) {
    note_obstacle("a micro-batch had another shape than the first since the last drain");
    return nullptr;
  }
  for (const std::shared_ptr<Replay>& replay : replays_) {
    if (replay.use_count() == 1 && replay->version() == version) {
      ++replayed_passes_;
      return replay;
    }
  }
  return nullptr;
}

Outcome Chunk::replay_forward(Replay& replay, const Work& work, const Job& job,
                              const Messages& in) {
  generators_.seed(key_for(work, job, first_layer_));
  return replay.forward(in.front().packed(), target_in(in), !is_last() || job.wants_outputs);
}

void Chunk::note_obstacle(const std::string& obstacle) {
  const std::lock_guard lock(obstacle_mutex_);
  if (obstacle_.empty()) {
    obstacle_ = obstacle;
  }
}

void Chunk::report(StageStats& stats) const {
  stats.replays += replayed_passes_ + learner_.replayed_updates();
  stats.captures = std::max<std::int64_t>(stats.captures, captures_);
  const std::lock_guard lock(obstacle_mutex_);
  if (blueprint_.options.cuda_graphs && stats.graph_obstacle.empty()) {
    stats.graph_obstacle = stream_.device().is_cpu() ? kOnCpu : obstacle_;
  }
}

}  // namespace millrace
