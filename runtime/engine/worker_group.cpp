#include "runtime/engine/worker_group.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "runtime/comm/control_channel.h"
#include "runtime/engine/microbatch.h"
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
    if (const int last = placement.worker_of(replica, placement.stages() - 1);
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

TensorMap WorkerGroup::copy_weights(bool of_all_layers) {
  TensorMap copies;
  const auto copy = [&](const NamedTensor& named) {
    if (!copies.contains(named.name)) {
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
  const auto overwrite_those_of = [&](std::span<const Layer> layers,
                                      std::optional<ChunkId> holder) {
    for_each_tensor(layers, [&](const NamedTensor& named) {
      const auto found = weights.find(named.name);
      if (found != weights.end() && spec_.holder_of(named.tensor) == holder) {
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

void WorkerGroup::export_optimizer(TensorMap& into) {
  on_callers_streams([&](Chunk& chunk) {
    if (chunk.replica() == 0) {
      chunk.optimizer().updater().export_state(into);
    }
  });
}

void WorkerGroup::import_optimizer(const TensorMap& saved) {
  const c10::InferenceMode trainable_tensors(false);
  on_callers_streams([&](Chunk& chunk) { chunk.import_optimizer(saved); });
  await_callers_streams();
}

void WorkerGroup::move_other_layers_to_host() const {
  for_each_tensor(spec_.layers, [&](const NamedTensor& named) {
    if (!named.tensor.is_cpu() && !spec_.holder_of(named.tensor)) {
      named.tensor.set_data(named.tensor.variable_data().cpu());
    }
  });
}

}  // namespace millrace
