#include "runtime/engine/chunk.h"

#include <millrace/error.h>

#include <ATen/ops/full_like.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include <algorithm>

#include "runtime/model/autocast.h"
#include "runtime/model/placement.h"
#include "runtime/model/run.h"

namespace millrace {

Chunk::Chunk(const Blueprint& blueprint, int replica, int index, at::Device memory, Stream& stream,
             Outlet* outlet)
    : blueprint_(blueprint),
      replica_(replica),
      index_(index),
      first_layer_(blueprint.first_layer_of(index)),
      layers_(blueprint.layers_of(index)),
      memory_(memory),
      stream_(stream),
      outlet_(outlet),
      state_(blueprint, {replica, index}),
      learner_(blueprint, index, state_, memory),
      has_twin_here_(blueprint.setup.workers_here(blueprint.topology.stage_of(index)).size() > 1),
      generators_(memory) {}

void Chunk::take() {
  if (replays_.empty()) {
    state_.place(memory_, blueprint_.plan.channels_last);
    segments_ = find_segments(layers_, state_, blueprint_.setup.trained_by == &kZeroBubble);
  } else {
    state_.take_again();
  }
  learner_.restart();
  graph_modes_ = graph_modes();
  modes_ = blueprint_.shares_modules ? Modes() : Modes(layers_);
  parameters_checked_ = false;
  finite_buffers_.clear();
  if (skips() && !is_exact()) {
    std::ranges::copy_if(state_.buffers(), std::back_inserter(finite_buffers_),
                         [](const at::Tensor& buffer) { return all_finite({&buffer, 1}); });
  }
}

void Chunk::give_back() {
  state_.give_back();
  if (replays_.empty() || state_.buffers_move()) {
    drop_graphs();
    state_.release();
  }
}

void Chunk::import_optimizer(const TensorMap& saved) {
  // The state gets new memory.
  drop_graphs();
  learner_.restart();
  learner_.updater().import_state(saved, state_.data());
}

void Chunk::rest() {
  learner_.versions().bind(nullptr);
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
    learner_.expect_update(job);
  }
}

Messages Chunk::run(const Action& action, const JobPtr& job, Messages in, bool backward_is_next) {
  modes_.set_evaluating(job->evaluates());
  switch (action.op) {
    case Op::forward:
      return forward(
          action.work, job, in,
          backward_is_next || !blueprint_.options.recompute || job->kind == Job::Kind::unlabelled);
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
      return learner_.share_tied(action);
    case Op::gather:
      return learner_.gather(action, std::move(in));
    case Op::clip:
      return clip(action, in);
    case Op::adopt_tied:
      learner_.adopt_tied(action, in);
      break;
    case Op::pass_norm:
      return learner_.pass_norm(action, in);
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
  Stash& stash = stashes_[work] = {job, learner_.version_for(work)};
  stash.replay = replay_for(work, *job, in, stash.version.get());
  if (stash.replay) {
    stash.tape = {stash.replay, &stash.replay->tape()};
    return pass_on(work, job, replay_forward(*stash.replay, work, *job, in));
  }
  learner_.versions().bind(stash.version);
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
  // Now, before the next stage may change the outputs in place.
  stash.is_bad_batch = blueprint_.setup.schedule == &kPartime && (skips() || is_on_cpu()) &&
                       !all_finite(tape.outputs());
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
  if (const auto replay = blueprint_.options.loss ? nullptr : replay_for(work, *job, in, nullptr)) {
    return pass_on(work, job, replay_forward(*replay, work, *job, in));
  }
  learner_.versions().bind(nullptr);
  Outcome outcome;
  run_layers(work, *job, in.front().packed(), unpack(target_in(in)), outcome);
  refuse_buffers_that_a_twin_shares();
  return pass_on(work, job, outcome);
}

void Chunk::late_loss(const Work& work, const JobPtr& job, const Messages& in) {
  Stash& stash = stashes_.at(work);
  // A copy, since the loss may work in place.
  const auto [output, leaves] = graft({stash.output, cloned(stash.tape->outputs())});
  Outcome outcome{.output = output};
  {
    const Autocast autocast(memory_.type(), blueprint_.options.autocast_bfloat16);
    score(work, *job, unpack(in.front().packed()), outcome);
  }
  note_loss(outcome.loss);
  // They belong to a later batch.
  buffers_before_batch_.clear();
  stash.output_gradients = differentiate({outcome.loss}, unit_seeds({outcome.loss}), leaves);
  pass_on(work, job, outcome);
}

DrawKey Chunk::key_for(const Work& work, const Job& job, int layer) const {
  return {job.seed, job.step, microbatch_of(work, job), layer,
          blueprint_.options.recompute && !job.evaluates()};
}

Tape Chunk::run_layers(const Work& work, const Job& job, const Packed& input, const Value& target,
                       Outcome& outcome) {
  const Autocast autocast(memory_.type(), blueprint_.options.autocast_bfloat16);
  const UseStandIns stand_ins(state_.stand_ins());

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
  learner_.versions().keep_layers_changes();
  return tape;
}

void Chunk::score(const Work& work, const Job& job, const Value& target, Outcome& outcome) {
  const Options& options = blueprint_.options;
  if (checks_loss_of(job)) {
    check_loss(outcome.output, target);
  }
  outcome.loss = run_loss(options.loss, outcome.output, target,
                          key_for(work, job, static_cast<int>(blueprint_.layers.size())));
  if (job.updates() && !std::exchange(loss_parameters_checked_, true)) {
    require_no_parameters_in_loss(outcome.loss, outcome.output, blueprint_.layers, state_.leaves());
  }
  if (options.metric) {
    outcome.metric = run_metric(options.metric, outcome.output, target);
  }
}

bool Chunk::checks_loss_of(const Job& job) const {
  return is_last() && loss_checks_ > 0 && job.kind == Job::Kind::train && job.shares.size() > 1 &&
         !blueprint_.options.loss.weight();
}

void Chunk::check_loss(const Value& output, const Value& target) {
  Scored scored{{output.form(), cloned(output.tensors())},
                {target.form(), cloned(target.tensors())}};
  if (previous_scored_) {
    require_mean_over_rows(blueprint_.options.loss, *previous_scored_, scored);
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
  outlet_->add(job, work.microbatch, outcome, stream_);
  return {};
}

Tensors Chunk::seeds_for(const Work& work, Stash& stash, Messages in) {
  Tensors gradients;
  if (!in.empty()) {
    skip_for(in.front().skip);
    gradients = std::move(in.front().parcel.tensors);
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
      learner_.add(parameters, std::move(found));
    });
  }
  if (stash.replay) {
    if (generators_.used_by_attention) {
      throw Error(
          "some of the stage's outputs got no gradient, which a CUDA graph of attention with "
          "dropout does not allow; drop the unused output, or turn the graphs off");
    }
    note_obstacle("some of its outputs got no gradient");
    learner_.versions().bind(stash.version);
  }
  if (op == Op::backward_input) {
    return tape.backward_input(std::move(gradients));
  }
  // Under the exact schedules, the whole gradient's norm tells all stages at once.
  const bool distrusts = skips() && !is_exact();
  bool finite = true;
  const auto collect = [&](auto parameters, Tensors found) {
    finite = finite && (!distrusts || all_finite(found));
    learner_.add(parameters, std::move(found));
  };
  gradients = tape.backward(std::move(gradients), collect, /*keep=*/stash.replay != nullptr);
  const bool is_bad = distrusts ? !(finite && all_finite(gradients))
                                : stash.is_bad_batch &&
                                      !(all_finite(learner_.gradients()) && all_finite(gradients));
  if (is_bad) {
    learner_.drop_gradients();
    gradients.clear();
    skip_for(stash.is_bad_batch ? Skip::bad_loss : Skip::bad_gradient);
  }
  return gradients;
}

Messages Chunk::backward(const Action& action, Messages in) {
  Stash& stash = stashes_.at(action.work);
  if (!stash.replay) {
    learner_.versions().bind(stash.version);
  }

  Tensors gradients;
  state_.with_buffers(stash.buffers, [&] {
    if (Tensors seeds = seeds_for(action.work, stash, std::move(in)); !seeds.empty()) {
      gradients = run_backward(action.op, stash, std::move(seeds));
    } else {
      stash.tape.reset();
    }
  });
  learner_.count(stash.job->shares[microbatch_of(action.work, *stash.job)]);
  if (action.op == Op::backward) {
    stashes_.erase(action.work);
  }
  // Under `partime` the previous stage is at another batch, and has seen to the bad one itself.
  const bool is_news = skip_ == Skip::bad_gradient || blueprint_.setup.schedule != &kPartime;
  return Messages(action.out.size(),
                  {.parcel = {detached(gradients)}, .skip = is_news ? skip_ : Skip::no});
}

void Chunk::backward_weights(const Work& work) {
  Stash stash = std::move(stashes_.extract(work).mapped());
  if (stash.tape) {
    state_.with_buffers(stash.buffers, [&] {
      stash.tape->backward_weights(
          [this](auto parameters, Tensors found) { learner_.add(parameters, std::move(found)); });
    });
  }
}

Messages Chunk::clip(const Action& action, const Messages& in) {
  Messages out = learner_.clip(action, in);
  if (skips() && is_exact() && !all_finite({&learner_.whole_squared_norm(), 1})) {
    skip_for(Skip::bad_gradient);
  }
  return out;
}

void Chunk::refuse_bad_gradient(std::int64_t step) const {
  const Tensors& gradients = learner_.gradients();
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
    for (auto next = blueprint_.layers.begin() + first_layer_ + (layer - layers_.begin()) + 1;
         next != blueprint_.layers.end() && next->parameters.empty(); ++next) {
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
    refuse_bad_gradient(learner_.step_of(action.work.batch) + 1);
  }
  if (std::exchange(skip_, Skip::no) != Skip::no) {
    learner_.drop_gradients();
    if (!before.empty()) {
      state_.restore_buffers(before);
    }
  }
  return learner_.update(action);
}

void Chunk::refuse_unregistered_parameters(const Tape& tape) const {
  for (at::Tensor stray : tape.stray_leaves()) {
    for (const auto& [original, replica] : state_.stand_ins()) {
      if (stray.is_same(original)) {
        throw Error(
            "a custom autograd function has got a tied or replicated weight itself, and so would "
            "miss this stage's copy; pass it w.view_as(w) in place of w");
      }
      stray = stray.is_same(replica) ? original : stray;
    }
    for (const Layer& layer : blueprint_.layers) {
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

}  // namespace millrace
