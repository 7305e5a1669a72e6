#include "runtime/engine/router.h"

#include <algorithm>

#include "runtime/device/cpu.h"

namespace millrace {

Router::Router(const PipelineSpec& spec, Backend& backend, JobTracker& tracker,
               ControlChannel* channel, Trace* trace, const CommThread::OnFailure& on_failure)
    : backend_(backend),
      placement_(spec.placement),
      trace_(trace),
      inboxes_(placement_.workers()),
      local_(spec, backend, inboxes_, trace, on_failure) {
  // Across processes, a transfer thread needs the core of the worker that waits for it.
  if (placement_.processes() == 1 && placement_.workers() <= usable_cpu_threads()) {
    std::ranges::for_each(inboxes_, &Inbox::spin_before_sleeping);
  }
  if (channel != nullptr) {
    try {
      remote_ =
          std::make_unique<RemoteTransport>(spec, backend, *channel, inboxes_, tracker, on_failure);
    } catch (...) {
      // The others may be inside NCCL's start-up, which only the end of their process interrupts.
      std::rethrow_exception(channel->world().give_up(std::current_exception()));
    }
  }
}

void Router::send(int from_worker, int to_worker, const MessageId& id, Message message) {
  Transport& transport = placement_.is_here(to_worker) ? static_cast<Transport&>(local_) : *remote_;
  transport.send(from_worker, to_worker, id, std::move(message));
}

void Router::all_reduce(int worker, Message message) {
  Transport& transport = remote_ ? static_cast<Transport&>(*remote_) : local_;
  transport.all_reduce(worker, std::move(message));
}

void Router::check() {
  if (remote_) {
    remote_->check();
  }
}

Payload Router::import(Payload payload, at::Device from, at::Device to, bool channels_last) {
  if (from == to || payload.tensors.empty()) {
    return payload;
  }
  std::unique_ptr<Route>& route = imports_[{from.index(), to.index()}];
  if (!route) {
    route = std::make_unique<Route>(backend_, from, to, nullptr, trace_);
  }
  return route->carry(payload, channels_last);
}

void Router::put(const JobPtr& job) {
  if (remote_) {
    remote_->put(job);
  }
  for (int worker = 0; worker < placement_.workers(); ++worker) {
    if (placement_.is_here(worker)) {
      inbox(worker).put(job);
    }
  }
}

void Router::close() {
  for (Inbox& each : inboxes_) {
    each.close();
  }
  if (remote_) {
    remote_->close();
  }
}

void Router::stop() {
  if (remote_) {
    remote_->stop();
  }
}

void Router::synchronize() {
  if (remote_) {
    remote_->synchronize();
  }
  local_.synchronize();
  for (auto& [devices, route] : imports_) {
    if (route) {
      route->synchronize();
    }
  }
}

}  // namespace millrace
