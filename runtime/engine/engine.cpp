#include "runtime/engine/engine.h"

#include <millrace/error.h>

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "runtime/engine/intake.h"
#include "runtime/remote/followers.h"

namespace millrace {
namespace {

void require_rate(double lr, std::string_view source) {
  if (!std::isfinite(lr) || lr < 0) {
    throw InvalidArgument(fmt::format("{} is {}; it must be a number from 0 up", source, lr));
  }
}

std::set<std::string> non_finite_buffers(std::span<const Layer> layers) {
  std::set<std::string> names;
  for (const Layer& layer : layers) {
    for (const auto& [name, buffer] : layer.buffers) {
      if (!all_finite({&buffer, 1})) {
        names.insert(name);
      }
    }
  }
  return names;
}

bool has_buffers(std::span<const Layer> layers) {
  return std::ranges::any_of(layers, [](const Layer& layer) { return !layer.buffers.empty(); });
}

}  // namespace

Engine::Engine(std::vector<Layer> layers, const Plan& plan, const Options& options,
               Backend& backend)
    : liaison_(Liaison::open(options)),
      blueprint_(agreed_blueprint(liaison_.get(), std::move(layers), plan, options, backend)),
      infinite_at_first_(non_finite_buffers(blueprint_.layers)),
      ledger_(blueprint_.setup.max_in_flight),
      collector_(options.on_nonfinite, ledger_),
      crew_(blueprint_, backend, ledger_, liaison_.get(),
            [this](const Job& job, int replica, Tensors part) {
              collector_.add(job.serial, replica, std::move(part));
            }),
      followers_(liaison_ ? std::make_unique<Followers>(blueprint_, *liaison_, collector_)
                          : nullptr),
      lr_(learning_rate(options.optimizer)),
      seed_(options.seed) {
  // The layers move now, but stay the user's until the first push.
  try {
    take_net();
    give_net_back();
  } catch (...) {
    crew_.fail(std::current_exception());
    throw;
  }
  if (followers_) {
    followers_->conclude("Pipeline", {});
  }
}

Engine::~Engine() = default;

std::int64_t Engine::push(const Value& input, const Value& target) {
  const std::lock_guard turn(turn_);
  ledger_.wait_for_room();
  return submit_push({input, target});
}

std::optional<std::int64_t> Engine::try_push(const Value& input, const Value& target) {
  const std::unique_lock turn(turn_, std::try_to_lock);
  ledger_.throw_if_failed();
  if (!turn || !ledger_.has_room()) {
    return std::nullopt;
  }
  if (crew_.must_idle_for(kind_of_push({input, target}) == Job::Kind::predict) &&
      !ledger_.is_idle()) {
    return std::nullopt;
  }
  return submit_push({input, target});
}

bool Engine::label(std::int64_t index, const Value& target) {
  const std::lock_guard turn(turn_);
  ledger_.wait_for_room();
  if (blueprint_.options.max_unlabelled == 0) {
    throw InvalidArgument("no push waits for a label; set Options::max_unlabelled");
  }
  if (const std::int64_t pushed = ledger_.stats().pushed; index < 0 || index >= pushed) {
    throw InvalidArgument(
        fmt::format("there is no push {} to label; {} have been made", index, pushed));
  }
  if (target.empty()) {
    throw InvalidArgument(fmt::format("the label for push {} is empty", index));
  }
  const auto waiting = unlabelled_.find(index);
  if (waiting == unlabelled_.end()) {
    return false;
  }
  require_target(target, waiting->second.rows);
  const auto job = std::make_shared<Job>();
  job->kind = Job::Kind::label;
  job->call = {.kind = Call::Kind::label, .labelled = waiting->second.batch};
  job->index = index;
  job->wants_result = blueprint_.options.keep_results;
  set_step(*job);
  submit_batch(job, {.microbatches = {{{}, target}}, .shares = {1}, .has_loss = true});
  unlabelled_.erase(waiting);
  return true;
}

void Engine::drain() {
  const std::lock_guard turn(turn_);
  finish_stream();
}

void Engine::finish_stream() {
  ledger_.throw_if_failed();
  if (!crew_.has_net()) {
    return;
  }
  const auto job = std::make_shared<Job>();
  job->kind = Job::Kind::drain;
  job->call.kind = Call::Kind::drain;
  job->first_batch = first_batch_.value_or(0);
  job->agenda = crew_.agenda_for(job->call);
  first_batch_.reset();
  unlabelled_.clear();
  submit(job, {});
  give_net_back();
  buffers_differ_ = false;
  if (followers_) {
    TensorMap weights = followers_->copy_weights();
    crew_.overwrite_weights(weights);
    if (blueprint_.setup.replicas > 1) {
      weights.merge(crew_.copy_weights(/*of_all_layers=*/false));
    }
    followers_->remember(weights);
  }
}

std::vector<Result> Engine::evaluate(const std::vector<Batch>& batches) {
  const std::lock_guard turn(turn_);
  ledger_.throw_if_failed();
  std::vector<Prepared> prepared;
  prepared.reserve(batches.size());
  for (const Batch& batch : batches) {
    prepared.push_back(prepare(batch, Job::Kind::evaluate));
  }

  // All replicas are to score the first one's model. Where that would take a real drain, the first
  // one works alone.
  if (buffers_differ_ && blueprint_.setup.schedule->exact) {
    finish_stream();
  }
  const bool had_net = crew_.has_net();
  const auto finish = [&] {
    ledger_.wait_until_idle();
    if (crew_.has_net() && !had_net) {
      give_net_back();
    }
    return ledger_.take_evaluations();
  };
  try {
    for (std::int64_t index = 0; index < std::ssize(prepared); ++index) {
      const auto job = std::make_shared<Job>();
      job->kind = Job::Kind::evaluate;
      job->call.kind = Call::Kind::infer;
      job->index = index;
      job->step = -1 - index;
      job->wants_result = true;
      ledger_.wait_for_room();
      submit_batch(job, prepared[index]);
    }
  } catch (...) {
    // The next evaluation must not get this one's results.
    finish();
    throw;
  }
  return finish();
}

std::map<std::string, at::Tensor> Engine::weights() {
  const std::lock_guard turn(turn_);
  ledger_.throw_if_failed();
  if (!crew_.has_net()) {
    return crew_.copy_weights(/*of_all_layers=*/true);
  }
  settle();
  TensorMap weights = crew_.copy_weights(/*of_all_layers=*/false);
  if (followers_) {
    weights.merge(followers_->copy_weights());
  }
  return weights;
}

void Engine::set_lr(double lr) {
  const std::lock_guard turn(turn_);
  ledger_.throw_if_failed();
  require_rate(lr, "the learning rate");
  lr_ = lr;
}

Stats Engine::stats() {
  Stats stats = ledger_.stats();
  stats.stages.resize(blueprint_.setup.stages());
  crew_.add_times(stats.stages);
  if (followers_) {
    followers_->add_times(stats.stages);
  }
  return stats;
}

const Trace& Engine::trace() { return require_trace(crew_.trace()); }

bool Engine::has_loss(const Batch& batch) const {
  const Loss& loss = blueprint_.options.loss;
  return loss && (!loss.needs_target() || !batch.target.empty());
}

Job::Kind Engine::kind_of_push(const Batch& batch) const {
  if (has_loss(batch)) {
    return Job::Kind::train;
  }
  return blueprint_.options.max_unlabelled > 0 ? Job::Kind::unlabelled : Job::Kind::predict;
}

Engine::Prepared Engine::prepare(const Batch& batch, Job::Kind kind) const {
  const Options& options = blueprint_.options;
  const Setup& setup = blueprint_.setup;
  if (!options.loss && !batch.target.empty()) {
    throw InvalidArgument("the batch has a target, but there is no loss; set Options::loss");
  }
  const int microbatches =
      kind == Job::Kind::train
          ? microbatches_for(options, setup.stages(), setup.replicas, size_to_split(batch))
          : microbatches_to_infer(options, setup.replicas);
  Prepared prepared{split(batch, kind == Job::Kind::unlabelled ? 1 : microbatches)};
  prepared.shares = loss_shares(prepared.microbatches, options.loss);
  prepared.has_loss = has_loss(batch);
  return prepared;
}

void Engine::set_step(Job& job) const {
  const Options& options = blueprint_.options;
  job.step = ledger_.stats().steps;
  const double factor = options.lr_schedule ? options.lr_schedule(job.step) : 1;
  require_rate(factor, "the factor from lr_schedule");
  job.lr = lr_ * factor;
}

std::int64_t Engine::submit_push(const Batch& batch) {
  const auto job = std::make_shared<Job>();
  job->kind = kind_of_push(batch);
  const Prepared prepared = prepare(batch, job->kind);
  job->index = ledger_.stats().pushed;
  job->wants_result = blueprint_.options.keep_results;
  if (job->kind == Job::Kind::train) {
    job->call.kind = Call::Kind::train;
    set_step(*job);
  } else {
    job->call.kind = job->kind == Job::Kind::predict ? Call::Kind::infer : Call::Kind::unlabelled;
    job->step = -1 - job->index;
  }
  submit_batch(job, prepared);

  if (job->kind == Job::Kind::unlabelled) {
    if (job->agenda->portions.front().history.expired()) {
      unlabelled_.erase(unlabelled_.begin());
    }
    unlabelled_[job->index] = {job->batch, batch.input.tensors().front().size(0)};
  }
  return job->index;
}

void Engine::submit_batch(const std::shared_ptr<Job>& job, const Prepared& batch) {
  const Setup& setup = blueprint_.setup;
  const Options& options = blueprint_.options;
  const bool trains = job->call.kind != Call::Kind::infer;
  job->seed = seed_;
  job->has_loss = batch.has_loss;
  job->wants_outputs = job->wants_result && job->kind != Job::Kind::label &&
                       (options.keep_outputs || !batch.has_loss);
  job->shares = batch.shares;
  job->call.microbatches = static_cast<int>(batch.microbatches.size());
  job->call.first_replica_only = !trains && buffers_differ_;
  job->agenda = crew_.agenda_for(job->call);
  job->batch = trains ? job->agenda->portions.front().history.batch() : 0;
  job->first_batch = job->updates() ? job->step : job->index;

  // All that can fail comes before the first message is posted.
  std::vector<Admitted> admitted;
  admitted.reserve(batch.microbatches.size());
  for (int replica = 0; replica < setup.replicas; ++replica) {
    const Portion& portion = job->agenda->portions[replica];
    for (const Batch& each : std::span(batch.microbatches).subspan(portion.first, portion.count)) {
      admitted.push_back(
          {crew_.admit(each.input, replica, 0, blueprint_.plan.channels_last),
           crew_.admit(each.target, replica, setup.chunks() - 1, /*channels_last=*/false)});
    }
  }
  take_net();
  // A pipeline that trains has graphs only for that.
  if (options.cuda_graphs && !std::ranges::all_of(setup.devices, &at::Device::is_cpu) &&
      job->kind == (options.loss ? Job::Kind::train : Job::Kind::predict) &&
      !std::exchange(has_captured_, true)) {
    submit_capture(*job, admitted);
  }
  if (trains && !first_batch_) {
    first_batch_ = job->first_batch;
    microbatches_ = job->call.microbatches;
  }
  if (trains && !setup.schedule->exact) {
    job->first_batch = *first_batch_;
  }
  buffers_differ_ =
      buffers_differ_ || (trains && setup.replicas > 1 && has_buffers(blueprint_.layers));
  submit(job, std::move(admitted));
}

void Engine::submit_capture(const Job& first, const std::vector<Admitted>& microbatches) {
  std::vector<Admitted> samples;
  for (const Portion& portion : first.agenda->portions) {
    if (portion.count > 0) {
      samples.push_back(microbatches[portion.first]);
    }
  }
  const auto job = std::make_shared<Job>();
  job->kind = Job::Kind::capture;
  job->has_loss = first.has_loss;
  // They tell the chunks how many micro-batches to expect, and that each has a loss.
  job->shares.assign(microbatches.size(), 1 / static_cast<double>(microbatches.size()));
  job->call = {.kind = Call::Kind::infer, .microbatches = static_cast<int>(samples.size())};
  job->agenda = crew_.agenda_for(job->call);
  submit(job, std::move(samples));
}

void Engine::submit(const std::shared_ptr<Job>& job, std::vector<Admitted> microbatches) {
  job->serial = jobs_++;
  if (job->has_result()) {
    ++job->unfinished;
    collector_.expect(job);
  }
  // The others hear of it only once the ledger has, since their results may come at once.
  const std::vector<Admitted> for_others = followers_ ? microbatches : std::vector<Admitted>();
  crew_.start(job, std::move(microbatches));
  if (followers_) {
    followers_->start(*job, for_others);
  }
}

void Engine::take_net() {
  if (crew_.has_net()) {
    return;
  }
  // The user may have unfrozen a tied weight since.
  require_whole(find_bonds(blueprint_.layers, blueprint_.setup.trained_by), plan().balance);
  crew_.take_net();
  if (followers_) {
    followers_->take_net();
  }
}

void Engine::settle() {
  crew_.settle();
  if (followers_) {
    followers_->settle(/*give_net_back=*/false, ledger_.stats(), crew_.trace());
  }
}

void Engine::give_net_back() {
  crew_.settle();
  crew_.give_net_back();
  has_captured_ = false;
  if (followers_) {
    followers_->settle(/*give_net_back=*/true, ledger_.stats(), crew_.trace());
  }
}

}  // namespace millrace
