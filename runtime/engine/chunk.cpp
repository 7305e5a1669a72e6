#include "runtime/engine/chunk.h"

#include <millrace/error.h>

#include <ATen/ops/full_like.h>
#include <fmt/format.h>

#include <algorithm>
#include <functional>

#include "runtime/model/autograd.h"
#include "runtime/model/run.h"
#include "runtime/stage/compiled_executor.h"
#include "runtime/stage/graph_executor.h"

namespace millrace {

Chunk::Chunk(const PipelineSpec& pipeline, const ChunkId& id, at::Device memory, Stream& stream,
             OutputGatherer* gatherer)
    : pipeline_(pipeline),
      spec_(pipeline.chunk_spec(id, memory)),
      replica_(id.replica),
      stream_(stream),
      gatherer_(gatherer),
      state_(spec_),
      optimizer_(spec_, state_, stream.device()),
      has_replica_here_(pipeline.placement.workers_here(spec_.stage()).size() > 1) {
  if (spec_.options.cuda_graphs) {
    executor_ = std::make_unique<GraphExecutor>(spec_, state_, optimizer_, stream);
  } else {
    executor_ = std::make_unique<CompiledExecutor>(spec_, state_, optimizer_.stash(),
                                                   optimizer_.sums(), stream.device());
  }
}

void Chunk::drop_stale_recording() {
  if (executor_->is_recording_stale()) {
    drop_recording();
  }
}

void Chunk::drop_recording() {
  executor_->drop_recording();
  optimizer_.release();
}

void Chunk::take() {
  executor_->has_recording() ? state_.take_again() : state_.place();
  optimizer_.restart();
  executor_->attach();
  modes_ = pipeline_.shares_modules ? Modes() : Modes(spec_.layers());
  parameters_checked_ = false;
  finite_buffers_.clear();
  if (skips() && !is_exact()) {
    std::ranges::copy_if(state_.buffers(), std::back_inserter(finite_buffers_),
                         [](const at::Tensor& buffer) { return all_finite({&buffer, 1}); });
  }
}

void Chunk::rest() {
  optimizer_.stash().bind(nullptr);
  modes_.set_evaluating(false);
}

void Chunk::give_back() {
  state_.give_back();
  if (!executor_->has_recording() || state_.buffers_move()) {
    drop_recording();
    state_.release();
  }
}

void Chunk::forget_optimizer() {
  // The optimizer's state gets new memory.
  drop_recording();
  optimizer_.restart();
  optimizer_.updater().forget_state();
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
    const History& history = job.step_program->replica_programs.front().history;
    optimizer_.expect_update(job.batch, {job.step, job.lr, job.groups},
                             history.first_microbatches());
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
      return infer(action.work, job, in);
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
    case Op::pass_through:
      return in;
    case Op::loss:
      late_loss(action.work, job, in);
      break;
    case Op::forget:
      in_flight_.erase(action.work);
      break;
    case Op::discard:
    case Op::exchange:
    case Op::reduce:
      break;
  }
  return {};
}

Microbatch Chunk::microbatch_for(const Work& work, const Job& job, const Messages& in) const {
  const int number = job.step_program->replica_programs[replica_].first + work.microbatch;
  return {.input = in.front().packed(),
          .target = spec_.is_last() ? in.back().packed() : Packed(),
          .rng = {.seed = job.seed,
                  .step = job.step,
                  .microbatch = number,
                  .must_repeat = spec_.options.recompute && !job.evaluates()},
          .trains = !job.evaluates(),
          // A micro-batch in which nothing counts has no mean.
          .has_loss = spec_.is_last() && job.has_loss && job.shares[number] > 0,
          .wants_output = !spec_.is_last() || job.wants_outputs};
}

Messages Chunk::forward(const Work& work, const JobPtr& job, const Messages& in,
                        bool keeps_activations) {
  Microbatch microbatch = microbatch_for(work, *job, in);
  microbatch.weights = optimizer_.version_for(work.batch);
  InFlight& in_flight = in_flight_[work] = {microbatch, job->shares[microbatch.rng.microbatch]};
  if (skips() && work.microbatch == 0) {
    buffers_before_batch_ = cloned(state_.buffers());
  }
  if (keeps_activations) {
    in_flight.microbatch.input = {};
  } else {
    // The pass may change both in place.
    in_flight.microbatch.input.tensors = cloned(microbatch.input.tensors);
    in_flight.buffers = cloned(state_.buffers());
  }
  if (spec_.is_last() && loss_checks_ > 0 && job->shares.size() > 1 &&
      !spec_.options.loss.weight()) {
    microbatch.before_loss = std::bind_front(&Chunk::check_mean_over_rows, this);
  }

  const ForwardPass pass = executor_->forward(microbatch);
  check_loss(pass);
  refuse_moving_buffers_in_replicas();
  if (!std::exchange(parameters_checked_, true)) {
    refuse_unregistered_parameters(*pass.activations);
  }

  if (job->kind == Job::Kind::unlabelled) {
    in_flight.output = pass.output.packing;
  }
  // Now, before the next stage may change the outputs in place.
  in_flight.is_bad_batch = spec_.schedule == &kPartime && (skips() || is_on_cpu()) &&
                           !all_finite(pass.activations->outputs());
  if (keeps_activations) {
    in_flight.activations = pass.activations;
    // Autograd has saved the buffer objects, and looks up their memory only in the backward pass.
    if (state_.buffers_move()) {
      in_flight.buffers = detached(state_.buffers());
    }
  }
  // An asynchronous stage hears of a bad loss only after later batches have used its statistics.
  if (skips() && !all_finite(finite_buffers_)) {
    state_.restore_buffers(buffers_before_batch_);
  }
  return pass_on(work, job, pass);
}

Messages Chunk::infer(const Work& work, const JobPtr& job, const Messages& in) {
  const Microbatch microbatch = microbatch_for(work, *job, in);
  if (job->kind == Job::Kind::capture) {
    const int replicas = spec_.topology.replicas;
    const int each = (static_cast<int>(job->shares.size()) + replicas - 1) / replicas;
    const Packed output = executor_->record(microbatch, each);
    return spec_.is_last() ? Messages() : Messages{Message::of(output)};
  }
  const ForwardPass pass = executor_->forward(microbatch);
  refuse_moving_buffers_in_replicas();
  return pass_on(work, job, pass);
}

void Chunk::late_loss(const Work& work, const JobPtr& job, const Messages& in) {
  InFlight& in_flight = in_flight_.at(work);
  // A copy, since the loss may work in place.
  const auto [output, leaves] =
      start_graph({in_flight.output, cloned(in_flight.activations->outputs())});
  ForwardPass pass{.output = pack(output)};
  {
    const Autocast autocast(spec_.memory.type(), spec_.options.autocast_bfloat16);
    compute_loss(spec_, microbatch_for(work, *job, in), pass);
  }
  check_loss(pass);
  // They belong to a later batch.
  buffers_before_batch_.clear();
  in_flight.output_gradients = differentiate({pass.loss}, unit_seeds({pass.loss}), leaves);
  pass_on(work, job, pass);
}

Messages Chunk::pass_on(const Work& work, const JobPtr& job, const ForwardPass& pass) {
  if (!spec_.is_last()) {
    return {Message::of(pass.output)};
  }
  gatherer_->add(job, work.microbatch, pass, stream_);
  return {};
}

Messages Chunk::backward(const Action& action, Messages in) {
  InFlight& in_flight = in_flight_.at(action.work);
  Tensors gradients;
  state_.with_buffers(in_flight.buffers, [&] {
    if (Tensors seeds = seeds_for(in_flight, std::move(in)); !seeds.empty()) {
      gradients = run_backward(action.op, in_flight, std::move(seeds));
    } else {
      in_flight.activations.reset();
    }
  });
  optimizer_.count(in_flight.share);
  if (action.op == Op::backward) {
    in_flight_.erase(action.work);
  }
  // Under `partime` the previous stage is at another batch, and has seen to the bad one itself.
  const bool is_news = skip_ == Skip::bad_gradient || spec_.schedule != &kPartime;
  return Messages(action.out.size(),
                  {.payload = {detached(gradients)}, .skip = is_news ? skip_ : Skip::no});
}

Tensors Chunk::seeds_for(InFlight& in_flight, Messages in) {
  Tensors gradients;
  if (!in.empty()) {
    skip_for(in.front().skip);
    gradients = std::move(in.front().payload.tensors);
  }
  if (skip_ != Skip::no) {
    return {};
  }
  if (in_flight.output_gradients) {
    return std::move(*in_flight.output_gradients);
  }
  if (!in_flight.microbatch.has_loss && std::ranges::none_of(gradients, &at::Tensor::defined)) {
    return {};
  }

  if (!in_flight.activations) {
    in_flight.activations = executor_->forward(in_flight.microbatch).activations;
  }
  const Tensors& outputs = in_flight.activations->outputs();
  if (in_flight.microbatch.has_loss) {
    const at::Tensor& loss = outputs.front();
    return {loss.requires_grad() ? at::full_like(loss, in_flight.share) : at::Tensor()};
  }
  // Under `partime` the gradient comes from another batch, whose shape may differ.
  const auto fits = [](const at::Tensor& gradient, const at::Tensor& output) {
    return !gradient.defined() || gradient.sizes() == output.sizes();
  };
  return std::ranges::equal(gradients, outputs, fits) ? gradients : Tensors();
}

Tensors Chunk::run_backward(Op op, const InFlight& in_flight, Tensors gradients) {
  if (op == Op::backward_input) {
    return in_flight.activations->backward_input(std::move(gradients));
  }
  // Under the exact schedules, the whole gradient's norm tells all stages at once.
  const bool checks_each = skips() && !is_exact();
  bool finite = true;
  gradients =
      in_flight.activations->backward(std::move(gradients), [&](auto parameters, Tensors found) {
        finite = finite && (!checks_each || all_finite(found));
        optimizer_.add(parameters, std::move(found));
      });
  if (checks_each || in_flight.is_bad_batch) {
    finite = (checks_each ? finite : all_finite(optimizer_.gradients())) && all_finite(gradients);
  }
  if (!finite) {
    optimizer_.drop_gradients();
    gradients.clear();
    skip_for(in_flight.is_bad_batch ? Skip::bad_loss : Skip::bad_gradient);
  }
  return gradients;
}

void Chunk::backward_weights(const Work& work) {
  InFlight in_flight = std::move(in_flight_.extract(work).mapped());
  if (in_flight.activations) {
    state_.with_buffers(in_flight.buffers, [&] {
      in_flight.activations->backward_weights(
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

Messages Chunk::update(const Action& action) {
  // Elsewhere, later batches have already used the buffers.
  const bool is_latest_batch = is_exact() || spec_.is_last();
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

void Chunk::check_loss(const ForwardPass& pass) {
  // A replayed loss has no autograd graph to look at.
  if (pass.loss.defined() && pass.loss.requires_grad() &&
      !std::exchange(loss_parameters_checked_, true)) {
    require_no_parameters_in_loss(pass.loss, unpack(pass.output), spec_.model, state_.leaves());
  }
  // Under `stop` too, where that is free, so that no stage blames its gradient for a bad loss.
  if (skips() ? !all_finite({&pass.loss, 1}) : is_on_cpu() && !starts_finite(pass.loss)) {
    skip_for(Skip::bad_loss);
  }
}

void Chunk::check_mean_over_rows(const Value& output, const Value& target) {
  Scored scored{{output.form(), cloned(output.tensors())},
                {target.form(), cloned(target.tensors())}};
  if (previous_scored_) {
    require_mean_over_rows(spec_.options.loss, *previous_scored_, scored);
  }
  previous_scored_ = --loss_checks_ > 0 ? std::optional(std::move(scored)) : std::nullopt;
}

void Chunk::refuse_bad_gradient(std::int64_t step) const {
  const std::span<const Layer> layers = spec_.layers();
  const Tensors& gradients = optimizer_.gradients();
  if (std::ranges::all_of(gradients, starts_finite)) {
    return;
  }
  // It spreads towards the input, so it began in the last layer that has it, or just after that.
  for (auto layer = layers.end(); layer-- != layers.begin();) {
    const auto is_bad = [&](const NamedTensor& weight) {
      return !all_finite({&gradients[state_.index_of(weight.tensor)], 1});
    };
    if (std::ranges::none_of(layer->parameters, is_bad)) {
      continue;
    }
    std::string suspects = fmt::format("layer '{}'", layer->name);
    for (auto next = spec_.model.begin() + spec_.first_layer + (layer - layers.begin()) + 1;
         next != spec_.model.end() && next->parameters.empty(); ++next) {
      suspects += fmt::format(" or layer '{}'", next->name);
    }
    throw NonFiniteLoss(
        fmt::format("the gradient turns NaN or infinite in {} at step {}, although the loss is "
                    "finite; look there for the likes of a square root of 0",
                    suspects, step),
        step);
  }
}

void Chunk::refuse_unregistered_parameters(const Activations& activations) const {
  for (at::Tensor stray : activations.stray_leaves()) {
    for (const auto& [original, replica] : state_.replicas()) {
      if (stray.is_same(original)) {
        throw Error(
            "a custom autograd function has got a tied or replicated weight itself, and so would "
            "miss this stage's copy; pass it w.view_as(w) in place of w");
      }
      stray = stray.is_same(replica) ? original : stray;
    }
    for (const Layer& layer : spec_.model) {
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

void Chunk::refuse_moving_buffers_in_replicas() {
  if (has_replica_here_ && state_.buffers_move()) {
    throw Error(
        "a layer gives its buffer new memory, which replicas in one process cannot keep apart; "
        "change it in place, or give each replica a process");
  }
}

}  // namespace millrace
