#include "runtime/engine/crew.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "runtime/engine/intake.h"
#include "runtime/remote/liaison.h"

namespace millrace {

Crew::Crew(const Blueprint& blueprint, Backend& backend, Ledger& ledger, Liaison* liaison,
           const Outlet::OnResult& on_result) try
    : blueprint_(blueprint),
      backend_(backend),
      ledger_(ledger),
      liaison_(liaison),
      trace_(blueprint.options.trace
                 ? std::make_unique<Trace>(blueprint.options.trace_limit, blueprint.setup.rank)
                 : nullptr),
      post_(blueprint, backend, ledger, liaison, trace_.get(),
            [this](const std::exception_ptr& failure) { fail(failure); }) {
  const Setup& setup = blueprint.setup;
  const Courier::OnFailure on_failure = [this](const std::exception_ptr& failure) {
    fail(failure);
  };
  for (int replica = 0; replica < setup.replicas; ++replica) {
    Outlet* outlet = nullptr;
    if (const int last = setup.worker_of(replica, setup.stages() - 1); setup.is_here(last)) {
      outlet = &outlets_
                    .try_emplace(replica, backend, setup.devices[last], replica, ledger, post_,
                                 trace_.get(), on_result, on_failure)
                    .first->second;
    }
    std::map<int, Worker*> of_stage;
    for (int chunk = 0; chunk < setup.chunks(); ++chunk) {
      const int worker = setup.worker_of(replica, chunk);
      if (!setup.is_here(worker)) {
        continue;
      }
      if (chunk < setup.stages()) {
        of_stage[worker] = &workers_.emplace_back(blueprint, worker, backend, post_, ledger, outlet,
                                                  trace_.get(), on_failure);
      }
      chunks_.push_back(&of_stage.at(worker)->chunk(chunk));
    }
  }
  if (liaison != nullptr) {
    liaison->pass_failures_to(on_failure);
  }
} catch (...) {
  if (liaison != nullptr) {
    liaison->report(std::current_exception());
  }
}

Crew::~Crew() {
  if (liaison_ != nullptr) {
    liaison_->end();
  }
  post_.close();
  for (Worker& worker : workers_) {
    worker.stop();
  }
  post_.stop();
  try {
    if (has_net_) {
      rest();
      give_net_back();
    }
  } catch (...) {  // NOLINT(bugprone-empty-catch): a failed device has nothing left to wait for.
  }
}

void Crew::fail(const std::exception_ptr& failure) {
  ledger_.fail(failure);
  // Before the links close, so that the others learn why they do.
  if (liaison_ != nullptr) {
    liaison_->report(failure);
  }
  post_.close();
}

void Crew::take_net() {
  // Tensors made in the caller's inference mode could not be trained on.
  const c10::InferenceMode normal_tensors(false);
  move_other_layers_to_host();
  // All look before any takes, since they may share tensors.
  std::ranges::for_each(chunks_, &Chunk::drop_stale_graphs);
  on_callers_streams([](Chunk& chunk) { chunk.take(); });
  if (blueprint_.shares_modules) {
    shared_modes_ = Modes(blueprint_.layers);
  }
  has_net_ = true;
}

void Crew::give_net_back() {
  const c10::InferenceMode normal_tensors(false);
  await_callers_streams();  // No job may have come to wait for them.
  on_callers_streams([](Chunk& chunk) { chunk.give_back(); });
  for (Worker& worker : workers_) {
    worker.stopwatch().pause();
  }
  has_net_ = false;
}

void Crew::settle() {
  ledger_.wait_until_idle();
  rest();
  ledger_.throw_if_failed();
}

void Crew::rest() {
  for (Chunk* chunk : chunks_) {
    chunk->rest();
  }
  shared_modes_.set_evaluating(false);
  for (Worker& worker : workers_) {
    worker.stream().synchronize();
  }
  post_.synchronize();
  for (auto& [replica, outlet] : outlets_) {
    outlet.synchronize();
  }
}

void Crew::on_callers_streams(c10::function_ref<void(Chunk&)> work) {
  fence_.clear();
  for (Chunk* chunk : chunks_) {
    const std::unique_ptr<Stream> stream = backend_.current_stream(chunk->device());
    // A stand-in is a copy of what an earlier chunk has placed, perhaps on another GPU.
    stream->wait(fence_.empty() ? nullptr : fence_.back());
    stream->run([&] { work(*chunk); });
    fence_.push_back(stream->record());
  }
}

void Crew::await_callers_streams() const {
  for (const EventPtr& event : fence_) {
    if (event) {
      event->wait();
    }
  }
}

bool Crew::follows_history(const Call& call) const {
  return !blueprint_.setup.schedule->exact && call.kind != Call::Kind::infer;
}

std::shared_ptr<const Agenda> Crew::agenda_for(const Call& call) {
  const auto make = [&] {
    auto agenda = std::make_shared<Agenda>(
        agenda_of(*blueprint_.setup.schedule, blueprint_.topology, call,
                  follows_history(call) ? previous_agenda_.get() : nullptr));
    if (liaison_ != nullptr) {
      agenda->transfers = order_transfers(blueprint_.topology, agenda->portions);
    }
    return agenda;
  };
  if (follows_history(call)) {
    return make();
  }
  std::shared_ptr<const Agenda>& known = agendas_[call];
  return known ? known : known = make();
}

Message Crew::admit(const Value& value, int replica, int chunk, bool channels_last) {
  const c10::InferenceMode normal_tensors(false);
  const Setup& setup = blueprint_.setup;
  const int worker = setup.worker_of(replica, chunk);
  if (setup.is_here(worker)) {
    return millrace::admit(value, setup.devices[worker], channels_last, backend_, post_);
  }
  Message message = millrace::admit(value, at::kCPU, channels_last, backend_, post_);
  if (const EventPtr ready = std::exchange(message.parcel.ready, nullptr)) {
    ready->wait();
  }
  return message;
}

bool Crew::must_idle_for(bool evaluates) const {
  return blueprint_.shares_modules && shared_modes_.evaluating() != evaluates;
}

void Crew::start(const std::shared_ptr<Job>& job, std::vector<Admitted> microbatches) {
  const Setup& setup = blueprint_.setup;
  const int last = setup.chunks() - 1;
  for (int replica = 0; replica < setup.replicas; ++replica) {
    const Portion& portion = job->agenda->portions[replica];
    for (int i = 0; i < portion.count; ++i) {
      auto& [input, target] = microbatches[portion.first + i];
      if (const int worker = setup.worker_of(replica, 0);
          setup.is_here(worker) && job->kind != Job::Kind::label) {
        post_.inbox(worker).put(activation_for({0, job->batch, i}), std::move(input));
      }
      if (const int worker = setup.worker_of(replica, last); setup.is_here(worker)) {
        post_.inbox(worker).put(target_for({last, job->batch, i}), std::move(target));
      }
    }
  }
  if (follows_history(job->call)) {
    previous_agenda_ = job->agenda;
  }
  submit(job);
}

void Crew::submit(const std::shared_ptr<Job>& job) {
  // No other job may run in this process beside a capture.
  const bool captures = job->kind == Job::Kind::capture;
  if (std::exchange(last_job_captured_, captures) || captures) {
    ledger_.wait_until_idle();
  }
  if (must_idle_for(job->evaluates())) {
    ledger_.wait_until_idle();
    shared_modes_.set_evaluating(job->evaluates());
  }
  job->fence = std::exchange(fence_, {});
  job->unfinished += static_cast<int>(workers_.size()) + post_.carriers();
  for (const auto& [replica, outlet] : outlets_) {
    job->unfinished += job->has_result() && job->agenda->portions[replica].count > 0 ? 1 : 0;
  }
  ledger_.begin(*job);
  post_.put(job);
}

void Crew::add_times(std::vector<StageStats>& stages) {
  for (Worker& worker : workers_) {
    if (worker.number() < blueprint_.setup.stages()) {
      stages[worker.number()] = worker.stopwatch().totals();
    }
  }
  for (const Chunk* chunk : chunks_) {
    if (chunk->replica() == 0) {
      chunk->report(stages[blueprint_.topology.stage_of(chunk->index())]);
    }
  }
}

Trace* Crew::trace() {
  for (Worker& worker : workers_) {
    worker.stopwatch().totals();
  }
  return trace_.get();
}

}  // namespace millrace
