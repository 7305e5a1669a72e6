#include "runtime/engine/engine.h"

#include <millrace/error.h>

#include <c10/core/InferenceMode.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "runtime/engine/microbatch.h"
#include "runtime/stage/optimizer_settings.h"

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

int count_groups(const Options& options, std::span<const Layer> layers) {
  int count = 1;
  for (const Layer& layer : options.parameter_options ? layers : layers.first(0)) {
    for (const auto& [name, parameter] : layer.parameters) {
      count = std::max(count, options.parameter_options(name, parameter).group + 1);
    }
  }
  return count;
}

bool has_buffers(std::span<const Layer> layers) {
  return std::ranges::any_of(layers, [](const Layer& layer) { return !layer.buffers.empty(); });
}

std::string kind_of(const at::Tensor& tensor) {
  return fmt::format("{} [{}]", c10::toString(tensor.scalar_type()),
                     fmt::join(tensor.sizes(), ", "));
}

void require_same_tensors(std::span<const Layer> layers, const TensorMap& saved) {
  TensorMap unknown = saved;
  const auto require = [&](const NamedTensor& own, bool may_grow) {
    if (!saved.contains(own.name)) {
      throw InvalidArgument(fmt::format("it lacks the model's '{}'", own.name));
    }
    unknown.erase(own.name);
    const at::Tensor& theirs = saved.at(own.name);
    if (theirs.scalar_type() != own.tensor.scalar_type() ||
        (!may_grow && theirs.sizes() != own.tensor.sizes())) {
      throw InvalidArgument(fmt::format("its '{}' is {}, but the model's is {}", own.name,
                                        kind_of(theirs), kind_of(own.tensor)));
    }
  };
  for (const Layer& layer : layers) {
    for (const NamedTensor& parameter : layer.parameters) {
      require(parameter, /*may_grow=*/false);
    }
    for (const NamedTensor& buffer : layer.buffers) {
      require(buffer, /*may_grow=*/true);
    }
  }
  if (!unknown.empty()) {
    throw InvalidArgument(fmt::format("the model lacks its '{}'", unknown.begin()->first));
  }
}

}  // namespace

Engine::Engine(std::vector<Layer> layers, const Plan& plan, const Options& options,
               const Cluster& cluster)
    : channel_(cluster.world != nullptr ? std::make_unique<ControlChannel>(*cluster.world)
                                        : nullptr),
      spec_(PipelineSpec::agreed(std::move(layers), plan, options, cluster, channel_.get())),
      infinite_at_first_(non_finite_buffers(spec_.layers)),
      tracker_(spec_.max_in_flight),
      merger_(options.on_nonfinite, tracker_),
      workers_(spec_, cluster.backend, tracker_, channel_.get(),
               [this](const Job& job, int replica, Tensors part) {
                 merger_.add(job.serial, replica, std::move(part));
               }),
      client_(channel_ ? std::make_unique<ControlClient>(spec_, *channel_, merger_) : nullptr),
      transfer_(spec_, workers_, channel_.get()),
      lr_(learning_rate(options.optimizer)),
      seed_(options.seed) {
  // The layers move now, but stay the user's until the first push.
  try {
    transfer_.place_deferred();
    take_model();
    give_model_back();
  } catch (...) {
    workers_.fail(std::current_exception());
    throw;
  }
  if (client_) {
    client_->send_return({.method = "Pipeline"});
  }
}

std::int64_t Engine::push(const Value& input, const Value& target) {
  const std::lock_guard turn(turn_);
  tracker_.wait_for_room();
  return submit_push({input, target});
}

std::optional<std::int64_t> Engine::try_push(const Value& input, const Value& target) {
  const std::unique_lock turn(turn_, std::try_to_lock);
  tracker_.throw_if_failed();
  if (!turn || !tracker_.has_room()) {
    return std::nullopt;
  }
  if (workers_.must_idle_for(kind_of_push({input, target}) == Job::Kind::predict) &&
      !tracker_.is_idle()) {
    return std::nullopt;
  }
  return submit_push({input, target});
}

std::int64_t Engine::push_rows(std::int64_t batch, BatchSize size) {
  const std::lock_guard turn(turn_);
  tracker_.wait_for_room();
  if (size.rows < 1 || !spec_.options.loss) {
    throw InvalidArgument("push_rows needs a loss, and a batch of at least one row");
  }
  if (is_draining_) {
    drain_locked();
  }
  const auto count = std::min<std::int64_t>(spec_.microbatches_for(size), size.rows);
  const RowRequest request{batch, size.rows, static_cast<int>(count)};
  Prepared prepared{.has_loss = true};
  const auto load_own = [&] {
    return prepared.loaded.emplace(workers_.load_rows(request)).weights;
  };
  std::vector<double> weights;
  for (const auto& [number, weight] :
       client_ ? client_->load_rows(request, load_own) : load_own()) {
    weights.push_back(weight);
  }
  prepared.shares = loss_shares(std::move(weights), size.rows);

  const auto job = std::make_shared<Job>();
  job->kind = Job::Kind::train;
  job->call.kind = Call::Kind::train;
  job->index = tracker_.stats().pushed;
  job->wants_result = spec_.options.keep_results;
  job->is_loaded_locally = true;
  set_step(*job);
  submit_batch(job, prepared);
  return job->index;
}

bool Engine::label(std::int64_t index, const Value& target) {
  const std::lock_guard turn(turn_);
  tracker_.wait_for_room();
  if (spec_.options.max_unlabelled == 0) {
    throw InvalidArgument("no push waits for a label; set Options::max_unlabelled");
  }
  if (const std::int64_t pushed = tracker_.stats().pushed; index < 0 || index >= pushed) {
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
  job->wants_result = spec_.options.keep_results;
  set_step(*job);
  submit_batch(job, {.microbatches = {{{}, target}}, .shares = {1}, .has_loss = true});
  unlabelled_.erase(waiting);
  return true;
}

void Engine::drain() {
  const std::lock_guard turn(turn_);
  drain_locked();
}

void Engine::drain_locked() {
  tracker_.throw_if_failed();
  if (!workers_.has_model()) {
    return;
  }
  if (!is_draining_) {
    const auto job = std::make_shared<Job>();
    job->kind = Job::Kind::drain;
    job->call.kind = Call::Kind::drain;
    job->first_batch = first_batch_.value_or(0);
    job->step_program = workers_.step_program_for(job->call);
    submit(job, {});
    first_batch_.reset();
    unlabelled_.clear();
    is_draining_ = true;
  }
  give_model_back();
  is_draining_ = false;
  buffers_differ_ = false;
  if (client_) {
    TensorMap weights = client_->copy_weights(/*with_deferred=*/false);
    workers_.put(StatePart::weights, weights);
    if (spec_.placement.replicas > 1) {
      weights.merge(workers_.copy_weights(/*of_all_layers=*/false, /*with_deferred=*/false));
    }
    client_->remember(weights);
  }
}

std::vector<Result> Engine::evaluate(const std::vector<Batch>& batches) {
  const std::lock_guard turn(turn_);
  tracker_.throw_if_failed();
  std::vector<Prepared> prepared;
  prepared.reserve(batches.size());
  for (const Batch& batch : batches) {
    prepared.push_back(prepare(batch, Job::Kind::evaluate));
  }

  // All replicas are to score the first one's model. Where that would take a real drain, the first
  // one works alone.
  if (buffers_differ_ && spec_.schedule->exact) {
    drain_locked();
  }
  if (is_draining_) {
    drain_locked();
  }
  if (is_evaluating_) {
    tracker_.wait_until_idle();
    tracker_.take_evaluations();
  }
  is_evaluating_ = true;
  const bool had_net = workers_.has_model();
  const auto finish = [&] {
    tracker_.wait_until_idle();
    if (workers_.has_model() && !had_net) {
      give_model_back();
    }
    is_evaluating_ = false;
    return tracker_.take_evaluations();
  };
  try {
    for (std::int64_t index = 0; index < std::ssize(prepared); ++index) {
      const auto job = std::make_shared<Job>();
      job->kind = Job::Kind::evaluate;
      job->call.kind = Call::Kind::infer;
      job->index = index;
      job->step = -1 - index;
      job->wants_result = true;
      tracker_.wait_for_room();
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
  tracker_.throw_if_failed();
  const bool is_running = workers_.has_model();
  if (is_running) {
    settle();
  }
  TensorMap weights = workers_.copy_weights(/*of_all_layers=*/!is_running);
  if (client_ && (is_running || !spec_.deferred.empty())) {
    weights.merge(client_->copy_weights(/*with_deferred=*/true));
  }
  return weights;
}

void Engine::set_lr(double lr) {
  const std::lock_guard turn(turn_);
  tracker_.throw_if_failed();
  require_rate(lr, "the learning rate");
  if (!groups_.empty()) {
    throw InvalidArgument("the groups have rates of their own; change those with set_groups");
  }
  lr_ = lr;
}

void Engine::set_groups(const std::vector<Optimizer>& groups) {
  const std::lock_guard turn(turn_);
  tracker_.throw_if_failed();
  const Optimizer& own = spec_.options.optimizer;
  for (const Optimizer& group : groups) {
    if (group.index() != own.index() || std::holds_alternative<CustomOptimizer>(group)) {
      throw InvalidArgument(fmt::format("a pipeline with the optimizer {} takes no group of {}",
                                        name_of(own), name_of(group)));
    }
    validate(group);
  }
  if (groups_.empty()) {
    group_count_ = count_groups(spec_.options, spec_.layers);
  }
  if (std::ssize(groups) < group_count_) {
    throw InvalidArgument(fmt::format("the parameters are in {} group(s), but {} were given",
                                      group_count_, groups.size()));
  }
  groups_ = groups;
}

Stats Engine::stats() {
  Stats stats = tracker_.stats();
  stats.stages.resize(spec_.placement.stages());
  workers_.add_stage_stats(stats.stages);
  if (client_) {
    client_->add_stage_stats(stats.stages);
  }
  return stats;
}

const Trace& Engine::trace() { return require_trace(workers_.trace()); }

bool Engine::has_loss(const Batch& batch) const {
  const Loss& loss = spec_.options.loss;
  return loss && (!loss.needs_target() || !batch.target.empty());
}

Job::Kind Engine::kind_of_push(const Batch& batch) const {
  if (has_loss(batch)) {
    return Job::Kind::train;
  }
  return spec_.options.max_unlabelled > 0 ? Job::Kind::unlabelled : Job::Kind::predict;
}

Engine::Prepared Engine::prepare(const Batch& batch, Job::Kind kind) const {
  const Options& options = spec_.options;
  const Placement& placement = spec_.placement;
  if (!options.loss && !batch.target.empty()) {
    throw InvalidArgument("the batch has a target, but there is no loss; set Options::loss");
  }
  const int microbatches = kind == Job::Kind::train
                               ? spec_.microbatches_for(size_to_split(batch))
                               : microbatches_to_infer(options, placement.replicas);
  Prepared prepared{split_batch(batch, kind == Job::Kind::unlabelled ? 1 : microbatches)};
  if (const auto& check = spec_.layers.front().check_input) {
    for (const Batch& microbatch : prepared.microbatches) {
      check(microbatch.input, kind == Job::Kind::train || kind == Job::Kind::unlabelled);
    }
  }
  std::vector<double> weights;
  for (const Batch& microbatch : prepared.microbatches) {
    weights.push_back(prepared.microbatches.size() > 1 ? loss_weight(microbatch, options.loss) : 1);
  }
  prepared.shares = loss_shares(std::move(weights), batch.input.tensors().front().size(0));
  prepared.has_loss = has_loss(batch);
  return prepared;
}

void Engine::set_step(Job& job) const {
  const Options& options = spec_.options;
  job.step = tracker_.stats().steps;
  const double factor = options.lr_schedule ? options.lr_schedule(job.step) : 1;
  require_rate(factor, "the factor from lr_schedule");
  job.lr = (groups_.empty() ? lr_ : 1) * factor;
  job.groups = groups_;
}

std::int64_t Engine::submit_push(const Batch& batch) {
  const auto job = std::make_shared<Job>();
  job->kind = kind_of_push(batch);
  const Prepared prepared = prepare(batch, job->kind);
  job->index = tracker_.stats().pushed;
  job->wants_result = spec_.options.keep_results;
  if (job->kind == Job::Kind::train) {
    job->call.kind = Call::Kind::train;
    set_step(*job);
  } else {
    job->call.kind = job->kind == Job::Kind::predict ? Call::Kind::infer : Call::Kind::unlabelled;
    job->step = -1 - job->index;
  }
  submit_batch(job, prepared);

  if (job->kind == Job::Kind::unlabelled) {
    if (job->step_program->replica_programs.front().history.expired()) {
      unlabelled_.erase(unlabelled_.begin());
    }
    unlabelled_[job->index] = {job->batch, batch.input.tensors().front().size(0)};
  }
  return job->index;
}

std::vector<DeviceBatch> Engine::to_devices(const Job& job, const Prepared& batch) {
  const Placement& placement = spec_.placement;
  std::vector<DeviceBatch> on_devices;
  on_devices.reserve(batch.microbatches.size());
  for (int replica = 0; replica < placement.replicas; ++replica) {
    const ReplicaProgram& replica_program = job.step_program->replica_programs[replica];
    for (const Batch& each :
         std::span(batch.microbatches).subspan(replica_program.first, replica_program.count)) {
      on_devices.push_back(
          {workers_.to_device(each.input, placement.worker_of(replica, 0),
                              spec_.plan.channels_last),
           workers_.to_device(each.target, placement.worker_of(replica, placement.chunks() - 1),
                              /*channels_last=*/false)});
    }
  }
  return on_devices;
}

void Engine::submit_batch(const std::shared_ptr<Job>& job, const Prepared& batch) {
  const Placement& placement = spec_.placement;
  const Options& options = spec_.options;
  if (is_draining_) {
    drain_locked();
  }
  const bool trains = job->call.kind != Call::Kind::infer;
  job->seed = seed_;
  job->has_loss = batch.has_loss;
  job->wants_outputs = job->wants_result && job->kind != Job::Kind::label &&
                       (options.keep_outputs || !batch.has_loss);
  job->shares = batch.shares;
  job->call.microbatches = static_cast<int>(batch.shares.size());
  job->call.first_replica_only = !trains && buffers_differ_;
  job->step_program = workers_.step_program_for(job->call);
  job->batch = trains ? job->step_program->replica_programs.front().history.batch() : 0;
  job->first_batch = job->updates() ? job->step : job->index;

  // All that can fail comes before the first message is sent.
  std::vector<DeviceBatch> on_devices =
      batch.loaded ? batch.loaded->for_job(*job) : to_devices(*job, batch);
  take_model();
  // A pipeline that trains has graphs only for that.
  if (options.cuda_graphs && !std::ranges::all_of(placement.devices, &at::Device::is_cpu) &&
      job->kind == (options.loss ? Job::Kind::train : Job::Kind::predict) &&
      !std::exchange(has_captured_, true)) {
    submit_capture(*job, on_devices);
  }
  if (trains && !first_batch_) {
    first_batch_ = job->first_batch;
    microbatches_ = job->call.microbatches;
  }
  if (trains && !spec_.schedule->exact) {
    job->first_batch = *first_batch_;
  }
  buffers_differ_ =
      buffers_differ_ || (trains && placement.replicas > 1 && has_buffers(spec_.layers));
  submit(job, std::move(on_devices));
}

void Engine::submit_capture(const Job& first, const std::vector<DeviceBatch>& microbatches) {
  std::vector<DeviceBatch> samples;
  for (const ReplicaProgram& replica_program : first.step_program->replica_programs) {
    if (replica_program.count > 0) {
      samples.push_back(microbatches[replica_program.first]);
    }
  }
  const auto job = std::make_shared<Job>();
  job->kind = Job::Kind::capture;
  job->has_loss = first.has_loss;
  job->is_loaded_locally = first.is_loaded_locally;
  // They tell the chunks how many micro-batches to expect, and that each has a loss.
  job->shares.assign(microbatches.size(), 1 / static_cast<double>(microbatches.size()));
  job->call = {.kind = Call::Kind::infer, .microbatches = static_cast<int>(samples.size())};
  job->step_program = workers_.step_program_for(job->call);
  submit(job, std::move(samples));
}

void Engine::submit(const std::shared_ptr<Job>& job, std::vector<DeviceBatch> microbatches) {
  job->serial = jobs_++;
  if (job->has_result()) {
    ++job->unfinished;
    merger_.expect(job);
  }
  // The others hear of it only once the job tracker has, since their results may come at once.
  const std::vector<DeviceBatch> for_others = client_ ? microbatches : std::vector<DeviceBatch>();
  workers_.start(job, std::move(microbatches));
  if (client_) {
    client_->start(*job, for_others);
  }
}

void Engine::take_model() {
  if (workers_.has_model()) {
    return;
  }
  // The user may have unfrozen a tied weight since.
  require_whole(find_no_cut_ranges(spec_.layers, spec_.trained_by), plan().balance);
  transfer_.send_changed();
  workers_.take_model();
  if (client_) {
    client_->take_model();
  }
}

void Engine::settle() {
  workers_.settle();
  if (client_) {
    client_->settle(/*gives_model_back=*/false, tracker_.stats(), workers_.trace());
  }
}

void Engine::give_model_back() {
  workers_.settle();
  workers_.give_model_back();
  has_captured_ = false;
  if (client_) {
    client_->settle(/*gives_model_back=*/true, tracker_.stats(), workers_.trace());
    transfer_.note_unchanged();
  }
}

void Engine::save(const std::filesystem::path& folder, const std::string& notes,
                  const std::map<std::string, std::string>& metadata) {
  const std::lock_guard turn(turn_);
  drain_locked();
  const Snapshot snapshot{.about = {.plan = plan(),
                                    .online = spec_.online_rule(microbatches_),
                                    .notes = notes,
                                    .microbatches = microbatches_},
                          .counters = tracker_.stats(),
                          .seed = seed_,
                          .lr = lr_,
                          .optimizer = name_of(spec_.options.optimizer)};
  transfer_.require_finite(StatePart::weights, infinite_at_first_);
  transfer_.require_finite(StatePart::optimizer, {});
  write_snapshot(folder, snapshot, [&](StatePart part, const std::filesystem::path& path) {
    transfer_.write(part, path,
                    part == StatePart::weights ? metadata : decltype(TensorFile::metadata)());
  });
}

void Engine::save_weights(const std::filesystem::path& path,
                          const std::map<std::string, std::string>& metadata) {
  const std::lock_guard turn(turn_);
  drain_locked();
  transfer_.write(StatePart::weights, path, metadata);
}

Checkpoint Engine::load(const std::filesystem::path& folder) {
  const std::lock_guard turn(turn_);
  tracker_.throw_if_failed();
  const c10::InferenceMode trainable_tensors(false);
  const StoredSnapshot stored = read_snapshot(folder);
  const Snapshot& snapshot = stored.snapshot;
  SafetensorsReader weights(stored.weights);
  SafetensorsReader optimizer_state(stored.optimizer);
  try {
    require_fits(snapshot, weights.describe(), optimizer_state.describe());
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(
        fmt::format("the checkpoint in {} does not fit: {}", folder.string(), error.what()));
  }
  drain_locked();
  try {
    transfer_.read(StatePart::weights, stored.weights, weights);
    take_model();
    if (spec_.options.loss) {
      transfer_.read(StatePart::optimizer, stored.optimizer, optimizer_state);
    }
  } catch (...) {
    // Half of the state is the checkpoint's.
    workers_.fail(std::current_exception());
    throw;
  }
  tracker_.restore(snapshot.counters);
  give_model_back();
  // As after a drain, the weights may then be used on any stream.
  workers_.await_callers_streams();
  seed_ = snapshot.seed;
  lr_ = snapshot.lr;
  microbatches_ = snapshot.about.microbatches;
  return snapshot.about;
}

void Engine::require_fits(const Snapshot& snapshot, const TensorMap& weights,
                          const TensorMap& optimizer_state) const {
  require_same_tensors(spec_.layers, weights);
  const Options& options = spec_.options;
  if (options.loss && snapshot.optimizer != name_of(options.optimizer)) {
    throw InvalidArgument(fmt::format("its optimizer is {}, but the pipeline's is {}",
                                      snapshot.optimizer, name_of(options.optimizer)));
  }
  const Updater any(options, {}, /*on_cpu=*/false);
  for (const Layer& layer : options.loss ? spec_.layers : std::vector<Layer>()) {
    any.check_state(optimizer_state, layer.parameters);
  }
}

}  // namespace millrace
