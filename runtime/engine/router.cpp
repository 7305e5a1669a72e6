#include "runtime/engine/router.h"

#include <algorithm>

#include "runtime/device/cpu_quota.h"
#include "runtime/engine/remote_transport.h"

namespace millrace {

Router::Router(const PipelineSpec& spec, Backend& backend, JobTracker& tracker,
               ControlChannel* channel, Trace* trace, const CommThread::OnFailure& on_failure)
    : backend_(backend), placement_(spec.placement), trace_(trace), inboxes_(placement_.workers()) {
  // A remote transport needs the core of a worker that waits for it.
  if (placement_.processes() == 1 && placement_.workers() <= usable_cpu_threads()) {
    std::ranges::for_each(inboxes_, &Inbox::spin_before_sleeping);
  }
  for (const auto& [from, to] : spec.message_ways()) {
    connect(from, to, spec);
  }
  for (int stage = 0; placement_.trained_by != nullptr && stage < placement_.stages(); ++stage) {
    const std::vector<int> replicas = placement_.workers_here(stage);
    if (placement_.all_reduces_in_one_process(stage, spec.options.link)) {
      std::vector<at::Device> gpus;
      for (const int worker : replicas) {
        gpus.push_back(placement_.devices[worker]);
      }
      reductions_.try_emplace(stage, backend, gpus);
      continue;
    }
    for (const int worker : replicas) {
      connect(worker, replicas.front(), spec);
      connect(replicas.front(), worker, spec);
    }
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

  std::vector<Communicator*> communicators;
  for (auto& [ends, route] : routes_) {
    if (route->communicator() != nullptr) {
      communicators.push_back(route->communicator());
    }
  }
  for (auto& [stage, reduction] : reductions_) {
    communicators.push_back(reduction.all_reduce.communicator());
  }
  if (!communicators.empty()) {
    comm_thread_.emplace(std::move(communicators), on_failure);
  }
}

Router::~Router() = default;

void Router::connect(int from_worker, int to_worker, const PipelineSpec& spec) {
  const at::Device from = placement_.devices[from_worker];
  const at::Device to = placement_.devices[to_worker];
  if (from_worker == to_worker || !placement_.is_here(from_worker) ||
      !placement_.is_here(to_worker) || routes_.contains(ends(from, to))) {
    return;
  }
  // Across processes, a process has one GPU, and only the remote transport may use NCCL on it.
  Link link = placement_.processes() == 1 ? spec.options.link : Link::automatic;
  if (link == Link::automatic && spec.plan.peer_copies && from != to) {
    link = Link::copy;
  }
  if (std::unique_ptr<Route> route = millrace::connect(backend_, from, to, link, trace_)) {
    routes_[ends(from, to)] = std::move(route);
  }
}

void Router::send(int replica, const MessageId& id, Message message) {
  const int from = placement_.worker_of(replica, id.from);
  const int to = placement_.worker_of(replica, id.to);
  if (placement_.is_here(to)) {
    send_between(from, to, id, std::move(message));
  } else {
    remote_->send(from, to, id, std::move(message));
  }
}

void Router::send_to_all_reduce(int worker, Message message) {
  remote_ ? remote_->send_to_all_reduce(worker, std::move(message))
          : all_reduce_here(worker, std::move(message));
}

void Router::all_reduce_here(int worker, Message message) {
  Reduction& reduction = reductions_.at(worker % placement_.stages());
  const std::lock_guard lock(reduction.mutex);
  reduction.terms.emplace(worker, std::move(message));
  if (std::ssize(reduction.terms) < placement_.replicas) {
    return;
  }
  Message marks;
  std::vector<int> workers;
  std::vector<Payload> payloads;
  for (auto& [sender, term] : std::exchange(reduction.terms, {})) {
    marks.add_marks_of(term);
    workers.push_back(sender);
    payloads.push_back(std::move(term.payload));
  }
  comm_thread_->sum(reduction.all_reduce, std::move(payloads),
                    [this, marks, workers](std::vector<Payload> sums) {
                      for (std::size_t i = 0; i < workers.size(); ++i) {
                        Message sum = marks;
                        sum.payload = std::move(sums[i]);
                        inbox(workers[i]).put(gradient_sum_from(workers[i]), std::move(sum));
                      }
                    });
}

void Router::check() {
  if (remote_) {
    remote_->check();
  }
}

void Router::send_between(int from_worker, int to_worker, const MessageId& id, Message message) {
  Inbox& destination = inbox(to_worker);
  const auto found =
      routes_.find(ends(placement_.devices[from_worker], placement_.devices[to_worker]));
  if (found == routes_.end() || from_worker == to_worker) {
    destination.put(id, std::move(message));
    return;
  }
  Route& route = *found->second;
  Payload payload = std::exchange(message.payload, {});
  auto deliver = [&destination, id, message = std::move(message)](Payload carried) mutable {
    message.payload = std::move(carried);
    destination.put(id, std::move(message));
  };
  if (comm_thread_ && route.communicator() != nullptr) {
    comm_thread_->send(route, std::move(payload), std::move(deliver));
  } else {
    deliver(route.carry(payload));
  }
}

Payload Router::import(Payload payload, at::Device from, at::Device to, bool channels_last) {
  if (from == to || payload.tensors.empty()) {
    return payload;
  }
  std::unique_ptr<Route>& route = imports_[ends(from, to)];
  if (!route) {
    route = std::make_unique<Route>(backend_, from, to, nullptr, trace_);
  }
  return route->carry(payload, channels_last);
}

int Router::carriers() const { return remote_ ? remote_->threads() : 0; }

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
  for (auto& [stage, reduction] : reductions_) {
    reduction.all_reduce.synchronize();
  }
  for (auto* routes : {&routes_, &imports_}) {
    for (auto& [ends, route] : *routes) {
      if (route) {
        route->synchronize();
      }
    }
  }
}

}  // namespace millrace
