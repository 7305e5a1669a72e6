#include "runtime/engine/worker_group.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <unordered_map>

#include "runtime/comm/control_channel.h"
#include "runtime/engine/microbatch.h"
#include "runtime/util/interrupt.h"
#include "runtime/util/tensors.h"

namespace millrace {

WorkerGroup::WorkerGroup(const PipelineSpec& spec, Backend& backend, JobTracker& tracker,
                         ControlChannel* channel, const OutputGatherer::OnResult& on_result) try
    : spec_(spec),
      backend_(backend),
      tracker_(tracker),
      channel_(channel),
      trace_(spec.options.trace
                 ? std::make_unique<Trace>(spec.options.trace_limit, spec.placement.rank)
                 : nullptr),
      router_(spec, backend, tracker, channel, trace_.get(),
              [this](const std::exception_ptr& failure) { fail(failure); }) {
  const Placement& placement = spec.placement;
  const CommThread::OnFailure on_failure = [this](const std::exception_ptr& failure) {
    fail(failure);
  };
  for (int replica = 0; replica < placement.replicas; ++replica) {
    OutputGatherer* gatherer = nullptr;
    if (const int last = placement.worker_of(replica, placement.chunks() - 1);
        placement.is_here(last)) {
      gatherer = &gatherers_
                      .try_emplace(replica, backend, placement.devices[last], replica, tracker,
                                   router_, trace_.get(), on_result, on_failure)
                      .first->second;
    }
    std::map<int, Worker*> of_stage;
    for (int chunk = 0; chunk < placement.chunks(); ++chunk) {
      const int worker = placement.worker_of(replica, chunk);
      if (!placement.is_here(worker)) {
        continue;
      }
      if (chunk < placement.stages()) {
        of_stage[worker] = &workers_.emplace_back(spec, worker, backend, router_, tracker, gatherer,
                                                  trace_.get(), on_failure);
      }
      chunks_.push_back(&of_stage.at(worker)->chunk(chunk));
    }
  }
  for_each_tensor(spec.layers, [&](const NamedTensor& named) {
    if (!spec.is_deferred(named.tensor) || spec.holder_of(named.tensor)) {
      weight_names_.insert(named.name);
    }
  });
  for (const Chunk* chunk : chunks_) {
    for (const NamedTensor& parameter : chunk->state().owned()) {
      updated_names_.insert(parameter.name);
    }
  }
  if (channel != nullptr) {
    channel->on_failure(on_failure);
  }
} catch (...) {
  if (channel != nullptr) {
    channel->fail(std::current_exception());
  }
}

WorkerGroup::~WorkerGroup() {
  if (channel_ != nullptr) {
    channel_->close();
    // This does nothing once rank 0 has closed the channel.
    const World& world = channel_->world();
    channel_->fail(std::make_exception_ptr(
        Error(world.name_of(world.rank()) + " has left the pipeline before rank 0")));
  }
  router_.close();
  for (Worker& worker : workers_) {
    worker.stop();
  }
  router_.stop();
  try {
    if (has_model_) {
      rest();
      give_model_back();
    }
  } catch (...) {  // NOLINT(bugprone-empty-catch): a failed device has nothing left to wait for.
  }
}

void WorkerGroup::fail(const std::exception_ptr& failure) {
  tracker_.fail(failure);
  // Before the links close, so that the others learn why they do.
  if (channel_ != nullptr) {
    channel_->fail(failure);
  }
  router_.close();
}

void WorkerGroup::take_model() {
  // Tensors made in the caller's inference mode could not be trained on.
  const c10::InferenceMode normal_tensors(false);
  move_other_layers_to_host();
  // All look before any takes, since they may share tensors.
  std::ranges::for_each(chunks_, &Chunk::drop_stale_recording);
  on_callers_streams([](Chunk& chunk) { chunk.take(); });
  if (spec_.shares_modules) {
    shared_modes_ = Modes(spec_.layers);
  }
  has_model_ = true;
}

void WorkerGroup::give_model_back() {
  const c10::InferenceMode normal_tensors(false);
  await_callers_streams();  // No job may have come to wait for them.
  on_callers_streams([](Chunk& chunk) { chunk.give_back(); });
  for (Worker& worker : workers_) {
    worker.stopwatch().pause();
  }
  has_model_ = false;
}

void WorkerGroup::settle() {
  tracker_.wait_until_idle();
  rest();
  tracker_.throw_if_failed();
}

void WorkerGroup::rest() {
  for (Chunk* chunk : chunks_) {
    chunk->rest();
  }
  shared_modes_.set_evaluating(false);
  for (Worker& worker : workers_) {
    worker.stream().synchronize();
  }
  router_.synchronize();
  for (auto& [replica, gatherer] : gatherers_) {
    gatherer.synchronize();
  }
}

void WorkerGroup::on_callers_streams(c10::function_ref<void(Chunk&)> work) {
  fence_.clear();
  for (Chunk* chunk : chunks_) {
    const std::unique_ptr<Stream> stream = backend_.current_stream(chunk->device());
    // A replica is a copy of what an earlier chunk has placed, perhaps on another GPU.
    stream->wait(fence_.empty() ? nullptr : fence_.back());
    stream->run([&] { work(*chunk); });
    fence_.push_back(stream->record());
  }
}

void WorkerGroup::await_callers_streams() const {
  for (const EventPtr& event : fence_) {
    if (event) {
      event->wait();
    }
  }
}

bool WorkerGroup::follows_history(const Call& call) const {
  return !spec_.schedule->exact && call.kind != Call::Kind::infer;
}

std::shared_ptr<const StepProgram> WorkerGroup::step_program_for(const Call& call) {
  const auto make = [&] {
    auto step_program = std::make_shared<StepProgram>(
        step_program_of(*spec_.schedule, spec_.topology, call,
                        follows_history(call) ? previous_step_program_.get() : nullptr));
    if (channel_ != nullptr) {
      step_program->transfers = order_transfers(spec_.topology, step_program->replica_programs);
    }
    return step_program;
  };
  if (follows_history(call)) {
    return make();
  }
  std::shared_ptr<const StepProgram>& known = step_programs_[call];
  return known ? known : known = make();
}

Message WorkerGroup::to_device(const Value& value, int worker, bool channels_last) {
  const c10::InferenceMode normal_tensors(false);
  const Placement& placement = spec_.placement;
  if (placement.is_here(worker)) {
    return millrace::to_device(value, placement.devices[worker], channels_last, backend_, router_);
  }
  Message message = millrace::to_device(value, at::kCPU, channels_last, backend_, router_);
  if (const EventPtr ready = std::exchange(message.payload.ready, nullptr)) {
    ready->wait();
  }
  return message;
}

LoadedRows WorkerGroup::load_rows(const RowRequest& request) {
  const Placement& placement = spec_.placement;
  const auto step_program = step_program_for({Call::Kind::train, request.microbatches});
  std::vector<int> replicas;
  for (int replica = 0; replica < placement.replicas; ++replica) {
    if (step_program->replica_programs[replica].count > 0 &&
        (placement.is_here(placement.worker_of(replica, 0)) ||
         placement.is_here(placement.worker_of(replica, placement.chunks() - 1)))) {
      replicas.push_back(replica);
    }
  }
  if (replicas.empty()) {
    return {};
  }
  const int first = step_program->replica_programs[replicas.front()].first;
  const ReplicaProgram& last = step_program->replica_programs[replicas.back()];
  const std::vector<Batch> microbatches =
      load_microbatches(spec_.options, request, first, last.first + last.count);
  const auto if_here = [&](const Value& value, int worker, bool channels_last) {
    return placement.is_here(worker) ? to_device(value, worker, channels_last) : Message();
  };
  LoadedRows loaded;
  for (const int replica : replicas) {
    const ReplicaProgram& program = step_program->replica_programs[replica];
    for (int number = program.first; number < program.first + program.count; ++number) {
      const Batch& each = microbatches[number - first];
      if (const auto& check = spec_.layers.front().check_input) {
        check(each.input, /*trains=*/true);
      }
      loaded.weights[number] = loss_weight(each, spec_.options.loss);
      loaded.by_replica[replica].push_back(
          {if_here(each.input, placement.worker_of(replica, 0), spec_.plan.channels_last),
           if_here(each.target, placement.worker_of(replica, placement.chunks() - 1), false)});
    }
  }
  return loaded;
}

std::vector<DeviceBatch> LoadedRows::for_job(const Job& job) const {
  std::vector<DeviceBatch> all(job.call.microbatches);
  for (const auto& [replica, own] : by_replica) {
    const ReplicaProgram& program = job.step_program->replica_programs[replica];
    std::copy_n(own.begin(), program.count, all.begin() + program.first);
  }
  return all;
}

bool WorkerGroup::must_idle_for(bool evaluates) const {
  return spec_.shares_modules && shared_modes_.evaluating() != evaluates;
}

void WorkerGroup::start(const std::shared_ptr<Job>& job, std::vector<DeviceBatch> microbatches) {
  const Placement& placement = spec_.placement;
  const int last = placement.chunks() - 1;
  for (int replica = 0; replica < placement.replicas; ++replica) {
    const ReplicaProgram& replica_program = job->step_program->replica_programs[replica];
    for (int i = 0; i < replica_program.count; ++i) {
      auto& [input, target] = microbatches[replica_program.first + i];
      if (const int worker = placement.worker_of(replica, 0);
          placement.is_here(worker) && job->kind != Job::Kind::label) {
        router_.inbox(worker).put(activation_for({0, job->batch, i}), std::move(input));
      }
      if (const int worker = placement.worker_of(replica, last); placement.is_here(worker)) {
        router_.inbox(worker).put(target_for({last, job->batch, i}), std::move(target));
      }
    }
  }
  if (follows_history(job->call)) {
    previous_step_program_ = job->step_program;
  }
  submit(job);
}

void WorkerGroup::submit(const std::shared_ptr<Job>& job) {
  // No other job may run in this process beside a capture.
  const bool captures = job->kind == Job::Kind::capture;
  if (std::exchange(last_job_captured_, captures) || captures) {
    tracker_.wait_until_idle();
  }
  if (must_idle_for(job->evaluates())) {
    tracker_.wait_until_idle();
    shared_modes_.set_evaluating(job->evaluates());
  }
  job->fence = std::exchange(fence_, {});
  job->unfinished += static_cast<int>(workers_.size()) + router_.transfer_threads();
  for (const auto& [replica, gatherer] : gatherers_) {
    job->unfinished +=
        job->has_result() && job->step_program->replica_programs[replica].count > 0 ? 1 : 0;
  }
  tracker_.begin(*job);
  router_.put(job);
}

void WorkerGroup::add_stage_stats(std::vector<StageStats>& stages) {
  for (Worker& worker : workers_) {
    if (worker.number() < spec_.placement.stages()) {
      stages[worker.number()] = worker.stopwatch().totals();
    }
  }
  for (const Chunk* chunk : chunks_) {
    if (chunk->replica() == 0) {
      chunk->report(stages[spec_.topology.stage_of(chunk->index())]);
    }
  }
}

Trace* WorkerGroup::trace() {
  for (Worker& worker : workers_) {
    worker.stopwatch().totals();
  }
  return trace_.get();
}

TensorMap WorkerGroup::copy_weights(bool of_all_layers, bool with_deferred) {
  TensorMap copies;
  const auto copy = [&](const NamedTensor& named) {
    if (!copies.contains(named.name) && weight_names_.contains(named.name) &&
        (with_deferred || !spec_.is_deferred(named.tensor))) {
      copies[named.name] = placed(named.tensor, at::kCPU, /*channels_last=*/false, /*copy=*/true);
    }
  };
  on_callers_streams([&](Chunk& chunk) {
    if (chunk.replica() == 0) {
      for_each_tensor(spec_.layers_of(chunk.index()), copy);
    }
  });
  if (of_all_layers) {
    for_each_tensor(spec_.layers, copy);
  }
  return copies;
}

void WorkerGroup::overwrite_weights(const TensorMap& weights) {
  if (weights.empty()) {
    return;
  }
  const c10::InferenceMode trainable_tensors(false);
  // A tied weight may come under a name that it has only in another process's layers.
  std::unordered_map<const void*, at::Tensor> numbers;
  for_each_tensor(spec_.layers, [&](const NamedTensor& named) {
    const auto found = weights.find(named.name);
    if (found != weights.end() && weight_names_.contains(named.name)) {
      numbers[named.tensor.unsafeGetTensorImpl()] = found->second;
    }
  });
  const auto overwrite_those_of = [&](std::span<const Layer> layers,
                                      std::optional<ChunkId> holder) {
    for_each_tensor(layers, [&](const NamedTensor& named) {
      const auto found = numbers.find(named.tensor.unsafeGetTensorImpl());
      if (found != numbers.end() && spec_.holder_of(named.tensor) == holder) {
        overwrite(named.tensor, found->second);
      }
    });
  };
  await_callers_streams();  // A chunk may still be copying a weight for its replica.
  on_callers_streams([&](Chunk& chunk) {
    overwrite_those_of(spec_.layers_of(chunk.index()), ChunkId{chunk.replica(), chunk.index()});
  });
  overwrite_those_of(spec_.layers, std::nullopt);
  await_callers_streams();  // As after a drain, the weights may then be used on any stream.
}

std::map<std::string, TensorOnDevice> WorkerGroup::state(StatePart part) {
  await_callers_streams();
  std::map<std::string, TensorOnDevice> tensors;
  const auto add = [&](const NamedTensor& named) {
    tensors.emplace(named.name, with_device(named.tensor));
  };
  for (Chunk* chunk : chunks_) {
    if (chunk->replica() == 0 && part == StatePart::optimizer) {
      TensorMap own;
      chunk->optimizer().updater().export_state(own);
      for (const auto& [name, tensor] : own) {
        tensors.emplace(name, TensorOnDevice{tensor, chunk->device()});
      }
    } else if (chunk->replica() == 0) {
      for_each_tensor(spec_.layers_of(chunk->index()), add);
    }
  }
  for_each_tensor(spec_.layers, [&](const NamedTensor& named) {
    if (part == StatePart::weights && spec_.placement.rank == 0 &&
        !spec_.is_deferred(named.tensor)) {
      add(named);
    }
  });
  return tensors;
}

TensorOnDevice WorkerGroup::with_device(const at::Tensor& weight) const {
  const Placement& placement = spec_.placement;
  const std::optional<ChunkId> holder = spec_.holder_of(weight);
  return {weight, holder ? placement.devices[placement.worker_of(holder->replica, holder->chunk)]
                         : at::Device(at::kCPU)};
}

void WorkerGroup::on_stream_of(const TensorOnDevice& tensor, c10::function_ref<void()> work) {
  backend_.current_stream(tensor.device)->run(work);
}

at::Tensor WorkerGroup::on_host(const TensorOnDevice& tensor) {
  at::Tensor result;
  on_stream_of(tensor, [&] {
    // The audit's GPUs are host memory, from which nothing else would make a copy.
    result = placed(tensor.tensor, at::kCPU, /*channels_last=*/false,
                    /*copy=*/!tensor.device.is_cpu());
  });
  return result;
}

void WorkerGroup::put(StatePart part, const TensorMap& tensors) {
  if (part == StatePart::weights) {
    overwrite_weights(tensors);
    return;
  }
  const c10::InferenceMode trainable_tensors(false);
  on_callers_streams([&](Chunk& chunk) {
    chunk.optimizer().updater().import_state(tensors, chunk.state().data());
  });
  await_callers_streams();
}

bool WorkerGroup::wants(StatePart part, const std::string& name) const {
  if (part == StatePart::weights) {
    return weight_names_.contains(name);
  }
  // A user's own key may have dots too.
  for (std::size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.', dot + 1)) {
    if (updated_names_.contains(name.substr(0, dot))) {
      return true;
    }
  }
  return false;
}

void WorkerGroup::forget_optimizer() {
  const c10::InferenceMode trainable_tensors(false);
  on_callers_streams([&](Chunk& chunk) { chunk.forget_optimizer(); });
  await_callers_streams();
}

std::vector<std::string> WorkerGroup::make_deferred(bool may_use_sources) {
  const c10::InferenceMode trainable_tensors(false);
  for (const Deferred& each : spec_.deferred) {
    if (!spec_.holder_of(each.tensor)) {
      make_placeholder(each.tensor);
    }
  }
  std::vector<std::string> missing;
  for (const Deferred& each : spec_.deferred) {
    if (spec_.holder_of(each.tensor) && is_placeholder(each.tensor)) {
      throw_if_interrupted();
      const at::Tensor made = may_use_sources ? each.make(spec_.placement.rank > 0) : at::Tensor();
      if (made.defined()) {
        each.tensor.set_data(made);
      } else {
        missing.push_back(each.name);
      }
    }
  }
  return missing;
}

void WorkerGroup::move_other_layers_to_host() const {
  for_each_tensor(spec_.layers, [&](const NamedTensor& named) {
    if (!named.tensor.is_cpu() && !spec_.holder_of(named.tensor)) {
      named.tensor.set_data(named.tensor.variable_data().cpu());
    }
  });
}

}  // namespace millrace
