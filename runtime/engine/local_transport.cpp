#include "runtime/engine/local_transport.h"

namespace millrace {

LocalTransport::LocalTransport(const PipelineSpec& spec, Backend& backend,
                               std::vector<Inbox>& inboxes, Trace* trace,
                               const CommThread::OnFailure& on_failure)
    : placement_(spec.placement), inboxes_(inboxes) {
  std::vector<Communicator*> communicators;
  const auto add_route = [&](int from_worker, int to_worker) {
    if (from_worker == to_worker || !placement_.is_here(from_worker) ||
        !placement_.is_here(to_worker) || routes_.contains(ends(from_worker, to_worker))) {
      return;
    }
    const at::Device from = placement_.devices[from_worker];
    const at::Device to = placement_.devices[to_worker];
    // Across processes, a process has one GPU, and only the remote transport may use NCCL on it.
    Link link = placement_.processes() == 1 ? spec.options.link : Link::automatic;
    if (link == Link::automatic && spec.plan.peer_copies && from != to) {
      link = Link::copy;
    }
    if (std::unique_ptr<Route> route = connect(backend, from, to, link, trace)) {
      communicators.push_back(route->communicator());
      routes_[ends(from_worker, to_worker)] = std::move(route);
    }
  };
  for (const auto& [from, to] : spec.connected_workers()) {
    add_route(from, to);
  }

  for (int stage = 0; spec.trained_by != nullptr && stage < placement_.stages(); ++stage) {
    const std::vector<int> replicas = placement_.workers_here(stage);
    if (placement_.all_reduces_in_one_process(stage, spec.options.link)) {
      std::vector<at::Device> gpus;
      for (const int worker : replicas) {
        gpus.push_back(placement_.devices[worker]);
      }
      const Reduction& reduction = reductions_.try_emplace(stage, backend, gpus).first->second;
      communicators.push_back(reduction.all_reduce.communicator());
      continue;
    }
    for (const int worker : replicas) {
      add_route(worker, replicas.front());
      add_route(replicas.front(), worker);
    }
  }

  std::erase(communicators, nullptr);
  if (!communicators.empty()) {
    comm_thread_.emplace(std::move(communicators), on_failure);
  }
}

void LocalTransport::send(int from_worker, int to_worker, const MessageId& id, Message message) {
  Inbox& destination = inboxes_[to_worker];
  const auto found = routes_.find(ends(from_worker, to_worker));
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

void LocalTransport::all_reduce(int worker, Message message) {
  Reduction& reduction = reductions_.at(worker % placement_.stages());
  const std::lock_guard lock(reduction.mutex);
  reduction.terms.emplace(worker, std::move(message));
  if (std::ssize(reduction.terms) < placement_.replicas) {
    return;
  }
  Message flags;
  std::vector<int> workers;
  std::vector<Payload> payloads;
  for (auto& [sender, term] : std::exchange(reduction.terms, {})) {
    flags.merge_flags(term);
    workers.push_back(sender);
    payloads.push_back(std::move(term.payload));
  }
  comm_thread_->sum(reduction.all_reduce, std::move(payloads),
                    [this, flags, workers](std::vector<Payload> sums) {
                      for (std::size_t i = 0; i < workers.size(); ++i) {
                        Message sum = flags;
                        sum.payload = std::move(sums[i]);
                        inboxes_[workers[i]].put(gradient_sum_from(workers[i]), std::move(sum));
                      }
                    });
}

void LocalTransport::synchronize() {
  for (auto& [stage, reduction] : reductions_) {
    reduction.all_reduce.synchronize();
  }
  for (auto& [devices, route] : routes_) {
    route->synchronize();
  }
}

}  // namespace millrace
