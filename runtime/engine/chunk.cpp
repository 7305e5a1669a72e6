#include "runtime/engine/chunk.h"

#include <millrace/error.h>

#include <ATen/Context.h>
#include <ATen/ops/full_like.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include <algorithm>

#include "runtime/device/ruined_capture.h"
#include "runtime/model/autocast.h"
#include "runtime/model/placement.h"
#include "runtime/model/run.h"
#include "runtime/util/errors.h"

namespace millrace {
namespace {

constexpr const char* kOnCpu = "it is on the CPU";

}  // namespace

Chunk::Chunk(const PipelineSpec& spec, int replica, int index, at::Device memory, Stream& stream,
             OutputGatherer* gatherer)
    : spec_(spec),
      replica_(replica),
      index_(index),
      first_layer_(spec.first_layer_of(index)),
      layers_(spec.layers_of(index)),
      memory_(memory),
      stream_(stream),
      gatherer_(gatherer),
      state_(spec, {replica, index}),
      optimizer_(spec, index, state_, memory),
      has_twin_here_(spec.placement.workers_here(spec.topology.stage_of(index)).size() > 1),
      generators_(memory) {}

void Chunk::take() {
  if (passes_.empty()) {
    state_.place(memory_, spec_.plan.channels_last);
    segments_ = find_segments(layers_, state_, spec_.placement.trained_by == &kZeroBubble);
  } else {
    state_.take_again();
  }
  optimizer_.restart();
  graph_modes_ = graph_modes();
  modes_ = spec_.shares_modules ? Modes() : Modes(layers_);
  parameters_checked_ = false;
  finite_buffers_.clear();
  if (skips() && !is_exact()) {
    std::ranges::copy_if(state_.buffers(), std::back_inserter(finite_buffers_),
                         [](const at::Tensor& buffer) { return all_finite({&buffer, 1}); });
  }
}

void Chunk::give_back() {
  state_.give_back();
  if (passes_.empty() || state_.buffers_move()) {
    drop_graphs();
    state_.release();
  }
}

void Chunk::import_optimizer(const TensorMap& saved) {
  // The state gets new memory.
  drop_graphs();
  optimizer_.restart();
  optimizer_.updater().import_state(saved, state_.data());
}

void Chunk::rest() {
  optimizer_.versions().bind(nullptr);
  modes_.set_evaluating(false);
}

std::vector<int> Chunk::trainable() const {
  std::vector<int> indices;
  for (int index = 0; index < std::ssize(state_.leaves()); ++index) {
    if (state_.leaves()[index].defined()) {
      indices.push_back(index);
    }
  }
  return indices;
}

void Chunk::begin(const Job& job) {
  if (job.updates()) {
    optimizer_.expect_update(job);
  }
}

Messages Chunk::run(const Action& action, const JobPtr& job, Messages in, bool backward_is_next) {
  modes_.set_evaluating(job->evaluates());
  switch (action.op) {
    case Op::forward:
      return forward(
          action.work, job, in,
          backward_is_next || !spec_.options.recompute || job->kind == Job::Kind::unlabelled);
    case Op::infer:
      return job->kind == Job::Kind::capture ? capture(*job, in) : infer(action.work, job, in);
    case Op::backward:
    case Op::backward_input:
      return backward(action, std::move(in));
    case Op::backward_weights:
      backward_weights(action.work);
      break;
    case Op::update:
      return update(action);
    case Op::share_tied:
      return optimizer_.share_tied(action);
    case Op::gather:
      return optimizer_.gather(action, std::move(in));
    case Op::clip:
      return clip(action, in);
    case Op::adopt_tied:
      optimizer_.adopt_tied(action, in);
      break;
    case Op::pass_norm:
      return optimizer_.pass_norm(action, in);
    case Op::relay:
      return in;
    case Op::loss:
      late_loss(action.work, job, in);
      break;
    case Op::forget:
      stashes_.erase(action.work);
      break;
    case Op::discard:
    case Op::exchange:
    case Op::reduce:
      break;
  }
  return {};
}

Messages Chunk::forward(const Work& work, const JobPtr& job, const Messages& in, bool keep_tape) {
  Stash& stash = stashes_[work] = {job, optimizer_.version_for(work)};
  stash.replay = pass_for(work, *job, in, stash.version.get());
  if (stash.replay) {
    stash.tape = {stash.replay, &stash.replay->tape()};
    return pass_on(work, job, replay_forward(*stash.replay, work, *job, in));
  }
  optimizer_.versions().bind(stash.version);
  stash.target = unpack(target_in(in));
  if (skips() && work.microbatch == 0) {
    buffers_before_batch_ = cloned(state_.buffers());
  }
  Packed input = in.front().packed();
  if (!keep_tape) {
    // The pass may change both in place.
    stash.input = {input.packing, cloned(input.tensors)};
    stash.buffers = cloned(state_.buffers());
  }

  Outcome outcome;
  Tape tape = run_layers(work, *job, input, stash.target, outcome);
  refuse_buffers_that_a_twin_shares();
  if (!std::exchange(parameters_checked_, true)) {
    refuse_unregistered_parameters(tape);
  }
  if (job->kind == Job::Kind::unlabelled) {
    stash.output = outcome.packed.packing;
  }
  if (keep_tape) {
    stash.tape = std::make_shared<Tape>(std::move(tape));
    // The graph has the buffer objects, and will look up their memory only in the backward pass.
    if (state_.buffers_move()) {
      stash.buffers = detached(state_.buffers());
    }
  }
  note_loss(outcome.loss);
  if (skips()) {
    // An asynchronous stage hears of the loss only after later batches have used its statistics.
    if (!all_finite(finite_buffers_)) {
      state_.restore_buffers(buffers_before_batch_);
    }
  }
  return pass_on(work, job, outcome);
}

Messages Chunk::infer(const Work& work, const JobPtr& job, const Messages& in) {
  const c10::NoGradGuard no_grad;
  // A pipeline that trains has graphs only for that.
  if (const auto replay = spec_.options.loss ? nullptr : pass_for(work, *job, in, nullptr)) {
    return pass_on(work, job, replay_forward(*replay, work, *job, in));
  }
  optimizer_.versions().bind(nullptr);
  Outcome outcome;
  run_layers(work, *job, in.front().packed(), unpack(target_in(in)), outcome);
  refuse_buffers_that_a_twin_shares();
  return pass_on(work, job, outcome);
}

void Chunk::late_loss(const Work& work, const JobPtr& job, const Messages& in) {
  Stash& stash = stashes_.at(work);
  // A copy, since the loss may work in place.
  const auto [output, leaves] = start_graph({stash.output, cloned(stash.tape->outputs())});
  Outcome outcome{.output = output};
  {
    const Autocast autocast(memory_.type(), spec_.options.autocast_bfloat16);
    score(work, *job, unpack(in.front().packed()), outcome);
  }
  note_loss(outcome.loss);
  // They belong to a later batch.
  buffers_before_batch_.clear();
  stash.output_gradients = differentiate({outcome.loss}, unit_seeds({outcome.loss}), leaves);
  pass_on(work, job, outcome);
}

RngKey Chunk::key_for(const Work& work, const Job& job, int layer) const {
  return {job.seed, job.step, microbatch_of(work, job), layer,
          spec_.options.recompute && !job.evaluates()};
}

Tape Chunk::run_layers(const Work& work, const Job& job, const Packed& input, const Value& target,
                       Outcome& outcome) {
  const Autocast autocast(memory_.type(), spec_.options.autocast_bfloat16);
  const ReplicaScope replicas(state_.replicas());

  const auto finish = [&](const Value& output) -> Tensors {
    outcome.packed = pack(output);
    for (at::Tensor& tensor : outcome.packed.tensors) {
      // Say, a positional embedding: its reader must not see this stage's next update.
      if (state_.shares_memory_with(tensor)) {
        tensor = tensor.clone();
      }
    }
    if (!is_last()) {
      return outcome.packed.tensors;
    }
    outcome.output = unpack(outcome.packed);
    if (job.kind == Job::Kind::unlabelled) {
      return outcome.packed.tensors;
    }
    // A micro-batch in which nothing counts has no mean.
    if (!job.has_loss || job.shares[microbatch_of(work, job)] == 0) {
      return {};
    }
    score(work, job, target, outcome);
    return {outcome.loss};
  };
  Tape tape(segments_, state_, input, key_for(work, job, first_layer_), finish);
  optimizer_.versions().keep_layers_changes();
  return tape;
}

void Chunk::score(const Work& work, const Job& job, const Value& target, Outcome& outcome) {
  const Options& options = spec_.options;
  if (checks_loss_of(job)) {
    check_loss(outcome.output, target);
  }
  outcome.loss = run_loss(options.loss, outcome.output, target,
                          key_for(work, job, static_cast<int>(spec_.layers.size())));
  if (job.updates() && !std::exchange(loss_parameters_checked_, true)) {
    require_no_parameters_in_loss(outcome.loss, outcome.output, spec_.layers, state_.leaves());
  }
  if (options.metric) {
    outcome.metric = run_metric(options.metric, outcome.output, target);
  }
}

bool Chunk::checks_loss_of(const Job& job) const {
  return is_last() && loss_checks_ > 0 && job.kind == Job::Kind::train && job.shares.size() > 1 &&
         !spec_.options.loss.weight();
}

void Chunk::check_loss(const Value& output, const Value& target) {
  Scored scored{{output.form(), cloned(output.tensors())},
                {target.form(), cloned(target.tensors())}};
  if (previous_scored_) {
    require_mean_over_rows(spec_.options.loss, *previous_scored_, scored);
  }
  previous_scored_ = --loss_checks_ > 0 ? std::optional(std::move(scored)) : std::nullopt;
}

void Chunk::note_loss(const at::Tensor& loss) {
  // Under `stop` too, where that is free, so that no stage blames its gradient for a bad loss.
  if (skips() ? !all_finite({&loss, 1}) : is_on_cpu() && !starts_finite(loss)) {
    skip_for(Skip::bad_loss);
  }
}

void Chunk::refuse_buffers_that_a_twin_shares() {
  if (has_twin_here_ && state_.buffers_move()) {
    throw Error(
        "a layer gives its buffer new memory, which replicas in one process cannot keep apart; "
        "change it in place, or give each replica a process");
  }
}

Messages Chunk::pass_on(const Work& work, const JobPtr& job, const Outcome& outcome) {
  if (!is_last()) {
    return {Message::of(outcome.packed)};
  }
  gatherer_->add(job, work.microbatch, outcome, stream_);
  return {};
}

Tensors Chunk::seeds_for(const Work& work, Stash& stash, Messages in) {
  Tensors gradients;
  if (!in.empty()) {
    skip_for(in.front().skip);
    gradients = std::move(in.front().payload.tensors);
  }
  if (skip_ != Skip::no || (!is_last() && std::ranges::none_of(gradients, &at::Tensor::defined))) {
    return {};
  }
  if (stash.output_gradients) {
    return std::move(*stash.output_gradients);
  }
  if (!stash.tape) {
    Outcome again;
    stash.tape =
        std::make_shared<Tape>(run_layers(work, *stash.job, stash.input, stash.target, again));
  }
  if (is_last()) {
    for (const at::Tensor& loss : stash.tape->outputs()) {
      const double share = stash.job->shares[microbatch_of(work, *stash.job)];
      gradients.push_back(loss.requires_grad() ? at::full_like(loss, share) : at::Tensor());
    }
  }
  // Under `partime` the gradient comes from another batch, whose shape may differ.
  return stash.tape->fits(gradients) ? gradients : Tensors();
}

Tensors Chunk::run_backward(Op op, Stash& stash, Tensors gradients) {
  Tape& tape = *stash.tape;
  if (stash.replay && stash.replay->starts_from(gradients)) {
    ++replayed_passes_;
    return stash.replay->backward(gradients, [this](auto parameters, Tensors found) {
      optimizer_.add(parameters, std::move(found));
    });
  }
  if (stash.replay) {
    if (generators_.used_by_attention) {
      throw Error(
          "some of the stage's outputs got no gradient, which a CUDA graph of attention with "
          "dropout does not allow; drop the unused output, or turn the graphs off");
    }
    note_obstacle("some of its outputs got no gradient");
    optimizer_.versions().bind(stash.version);
  }
  if (op == Op::backward_input) {
    return tape.backward_input(std::move(gradients));
  }
  // Under the exact schedules, the whole gradient's norm tells all stages at once.
  const bool distrusts = skips() && !is_exact();
  bool finite = true;
  const auto collect = [&](auto parameters, Tensors found) {
    finite = finite && (!distrusts || all_finite(found));
    optimizer_.add(parameters, std::move(found));
  };
  gradients = tape.backward(std::move(gradients), collect, /*keep=*/stash.replay != nullptr);
  // Under `partime` a good gradient meets a bad batch's activations before its loss is known.
  const bool is_bad_batch = spec_.placement.schedule == &kPartime && (skips() || is_on_cpu()) &&
                            !all_finite(tape.outputs());
  const bool is_bad =
      distrusts ? !(finite && all_finite(gradients))
                : is_bad_batch && !(all_finite(optimizer_.gradients()) && all_finite(gradients));
  if (is_bad) {
    optimizer_.drop_gradients();
    gradients.clear();
    skip_for(is_bad_batch ? Skip::bad_loss : Skip::bad_gradient);
  }
  return gradients;
}

Messages Chunk::backward(const Action& action, Messages in) {
  Stash& stash = stashes_.at(action.work);
  if (!stash.replay) {
    optimizer_.versions().bind(stash.version);
  }

  Tensors gradients;
  state_.with_buffers(stash.buffers, [&] {
    if (Tensors seeds = seeds_for(action.work, stash, std::move(in)); !seeds.empty()) {
      gradients = run_backward(action.op, stash, std::move(seeds));
    } else {
      stash.tape.reset();
    }
  });
  optimizer_.count(stash.job->shares[microbatch_of(action.work, *stash.job)]);
  if (action.op == Op::backward) {
    stashes_.erase(action.work);
  }
  // Under `partime` the previous stage is at another batch, and has seen to the bad one itself.
  const bool is_news = skip_ == Skip::bad_gradient || spec_.placement.schedule != &kPartime;
  return Messages(action.out.size(),
                  {.payload = {detached(gradients)}, .skip = is_news ? skip_ : Skip::no});
}

void Chunk::backward_weights(const Work& work) {
  Stash stash = std::move(stashes_.extract(work).mapped());
  if (stash.tape) {
    state_.with_buffers(stash.buffers, [&] {
      stash.tape->backward_weights(
          [this](auto parameters, Tensors found) { optimizer_.add(parameters, std::move(found)); });
    });
  }
}

Messages Chunk::clip(const Action& action, const Messages& in) {
  Messages out = optimizer_.clip(action, in);
  if (skips() && is_exact() && !all_finite({&optimizer_.whole_squared_norm(), 1})) {
    skip_for(Skip::bad_gradient);
  }
  return out;
}

void Chunk::refuse_bad_gradient(std::int64_t step) const {
  const Tensors& gradients = optimizer_.gradients();
  if (std::ranges::all_of(gradients, starts_finite)) {
    return;
  }
  // It spreads towards the input, so it began in the last layer that has it, or just after that.
  for (auto layer = layers_.end(); layer-- != layers_.begin();) {
    const auto is_bad = [&](const NamedTensor& weight) {
      return !all_finite({&gradients[state_.index_of(weight.tensor)], 1});
    };
    if (std::ranges::none_of(layer->parameters, is_bad)) {
      continue;
    }
    std::string suspects = fmt::format("layer '{}'", layer->name);
    for (auto next = spec_.layers.begin() + first_layer_ + (layer - layers_.begin()) + 1;
         next != spec_.layers.end() && next->parameters.empty(); ++next) {
      suspects += fmt::format(" or layer '{}'", next->name);
    }
    throw NonFiniteLoss(
        fmt::format("the gradient turns NaN or infinite in {} at step {}, although the loss is "
                    "finite; look there for the likes of a square root of 0",
                    suspects, step),
        step);
  }
}

Messages Chunk::update(const Action& action) {
  // Elsewhere, later batches have already used the buffers.
  const bool is_latest_batch = is_exact() || is_last();
  // Empty in a replica that has had no micro-batch.
  const Tensors before = is_latest_batch ? std::exchange(buffers_before_batch_, {}) : Tensors();
  if (!skips() && skip_ == Skip::no && is_on_cpu()) {
    refuse_bad_gradient(optimizer_.step_of(action.work.batch) + 1);
  }
  if (std::exchange(skip_, Skip::no) != Skip::no) {
    optimizer_.drop_gradients();
    if (!before.empty()) {
      state_.restore_buffers(before);
    }
  }
  return optimizer_.update(action);
}

void Chunk::refuse_unregistered_parameters(const Tape& tape) const {
  for (at::Tensor stray : tape.stray_leaves()) {
    for (const auto& [original, replica] : state_.replicas()) {
      if (stray.is_same(original)) {
        throw Error(
            "a custom autograd function has got a tied or replicated weight itself, and so would "
            "miss this stage's copy; pass it w.view_as(w) in place of w");
      }
      stray = stray.is_same(replica) ? original : stray;
    }
    for (const Layer& layer : spec_.layers) {
      for (const auto& [name, parameter] : layer.parameters) {
        if (parameter.is_same(stray)) {
          throw Error(fmt::format(
              "'{}' is used outside the layer that it belongs to, where its gradient would be "
              "lost; register it in that layer too, with register_parameter",
              name));
        }
      }
    }
  }
}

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
  if (!passes_.empty() && !(state_.is_as_given_back() && graph_modes() == graph_modes_)) {
    drop_graphs();
  }
}

void Chunk::drop_graphs() {
  sample_.reset();
  passes_.clear();
  generators_ = GraphGenerators(memory_);
  optimizer_.drop_graphs();
}

Messages Chunk::capture(const Job& job, const Messages& in) {
  Sample sample{in.front().packed(), target_in(in)};
  if (!sample_ || !is_like(sample.input, sample_->input) ||
      !is_like(sample.target, sample_->target)) {
    const std::lock_guard lock(capture_mutex());
    drop_graphs();
    optimizer_.restart();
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
  optimizer_.versions().bind(nullptr);
  const Tensors buffers = cloned(state_.buffers());
  // A layer may change its own weight.
  Tensors weights;

  Packed output;
  try {
    weights = cloned(state_.data());
    // The first run also lets the libraries choose their kernels and make their workspaces.
    output = warm_up(job, input, target, trains && on_gpu);
    if (const char* obstacle = on_gpu ? graph_obstacle_in(spec_.options) : kOnCpu) {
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
    passes_.clear();
    note_obstacle("layer '" + failure.layer + "' cannot be captured: " + failure.what());
  } catch (...) {
    passes_.clear();
    note_obstacle(message_of(std::current_exception()));
  }
  optimizer_.versions().bind(nullptr);
  if (passes_.empty()) {
    drop_graphs();
    optimizer_.restart();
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

  const Topology& topology = spec_.topology;
  const int microbatches =
      (static_cast<int>(job.shares.size()) + topology.replicas - 1) / topology.replicas;
  const int under_way =
      spec_.placement.schedule->activations(topology, topology.stage_of(index_), microbatches);
  // One more version keeps the prediction while a batch's later micro-batches need none.
  const int spare = under_way > 1 && microbatches >= under_way ? 1 : 0;
  const int count =
      trains ? (is_exact() ? std::min(under_way, microbatches) : under_way + spare) : 1;
  const auto forward = [&](const Packed& fixed_input, const Value& fixed_target, Outcome& outcome) {
    return run_layers({index_}, job, fixed_input, fixed_target, outcome);
  };
  for (const WeightStash::Version& version :
       trains ? optimizer_.versions().reserve(count) : std::vector<WeightStash::Version>(1)) {
    optimizer_.versions().bind(version);
    passes_.push_back(std::make_shared<GraphedPass>(stream_, version.get(), input, target,
                                                    generators_, forward, trains));
  }
  if (trains) {
    optimizer_.capture_update(stream_, passes_.front()->parameters());
  }
}

std::shared_ptr<GraphedPass> Chunk::pass_for(const Work& work, const Job& job, const Messages& in,
                                             const void* version) {
  // A micro-batch in which nothing counts has no loss.
  if (passes_.empty() || checks_loss_of(job) ||
      (is_last() && job.has_loss && job.shares[microbatch_of(work, job)] == 0)) {
    return nullptr;
  }
  if (!is_like(in.front().packed(), sample_->input) || !is_like(target_in(in), sample_->target)) {
    note_obstacle("a micro-batch had another shape than the first since the last drain");
    return nullptr;
  }
  for (const std::shared_ptr<GraphedPass>& replay : passes_) {
    if (replay.use_count() == 1 && replay->version() == version) {
      ++replayed_passes_;
      return replay;
    }
  }
  return nullptr;
}

Outcome Chunk::replay_forward(GraphedPass& replay, const Work& work, const Job& job,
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
  stats.replays += replayed_passes_ + optimizer_.replayed_updates();
  stats.captures = std::max<std::int64_t>(stats.captures, captures_);
  const std::lock_guard lock(obstacle_mutex_);
  if (spec_.options.cuda_graphs && stats.graph_obstacle.empty()) {
    stats.graph_obstacle = stream_.device().is_cpu() ? kOnCpu : obstacle_;
  }
}

}  // namespace millrace
