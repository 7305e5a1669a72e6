#include "runtime/engine/post.h"

#include <algorithm>

#include "runtime/device/cpu_quota.h"
#include "runtime/remote/ferry.h"

namespace millrace {

Post::Post(const Blueprint& blueprint, Backend& backend, Ledger& ledger, Liaison* liaison,
           Trace* trace, const Courier::OnFailure& on_failure)
    : backend_(backend), setup_(blueprint.setup), trace_(trace), inboxes_(setup_.workers()) {
  // A ferry needs the core of a worker that waits for it.
  if (setup_.processes() == 1 && setup_.workers() <= usable_cpu_threads()) {
    std::ranges::for_each(inboxes_, &Inbox::spin_before_sleeping);
  }
  const Link link = blueprint.options.link;
  for (const auto& [from, to] : blueprint.message_ways()) {
    connect(from, to, link);
  }
  for (int stage = 0; setup_.trained_by != nullptr && stage < setup_.stages(); ++stage) {
    const std::vector<int> replicas = setup_.workers_here(stage);
    for (const int worker : replicas) {
      connect(worker, replicas.front(), link);
      connect(replicas.front(), worker, link);
    }
  }
  if (liaison != nullptr) {
    try {
      ferry_ = std::make_unique<Ferry>(blueprint, backend, *liaison, inboxes_, ledger, on_failure);
    } catch (...) {
      // The others may be inside NCCL's start-up, which only the end of their process interrupts.
      std::rethrow_exception(liaison->world().give_up(std::current_exception()));
    }
  }

  std::vector<Route*> wired;
  for (auto& [ends, route] : routes_) {
    if (route->wire() != nullptr) {
      wired.push_back(route.get());
    }
  }
  if (!wired.empty()) {
    courier_.emplace(std::move(wired), on_failure);
  }
}

Post::~Post() = default;

void Post::connect(int from_worker, int to_worker, Link link) {
  const at::Device from = setup_.devices[from_worker];
  const at::Device to = setup_.devices[to_worker];
  if (from_worker == to_worker || !setup_.is_here(from_worker) || !setup_.is_here(to_worker) ||
      routes_.contains(ends(from, to))) {
    return;
  }
  // Across processes, a process has one GPU, and only the ferry may use NCCL on it.
  const bool may_choose = setup_.processes() == 1;
  if (std::unique_ptr<Route> route =
          millrace::connect(backend_, from, to, may_choose ? link : Link::automatic, trace_)) {
    routes_[ends(from, to)] = std::move(route);
  }
}

void Post::send(int replica, const MessageId& id, Message message) {
  const int from = setup_.worker_of(replica, id.from);
  const int to = setup_.worker_of(replica, id.to);
  if (setup_.is_here(to)) {
    send_between(from, to, id, std::move(message));
  } else {
    ferry_->send(from, to, id, std::move(message));
  }
}

void Post::send_to_all_reduce(int worker, Message message) {
  ferry_->send_to_all_reduce(worker, std::move(message));
}

void Post::send_between(int from_worker, int to_worker, const MessageId& id, Message message) {
  Inbox& destination = inbox(to_worker);
  const auto found = routes_.find(ends(setup_.devices[from_worker], setup_.devices[to_worker]));
  if (found == routes_.end() || from_worker == to_worker) {
    destination.put(id, std::move(message));
    return;
  }
  Route& route = *found->second;
  Parcel parcel = std::exchange(message.parcel, {});
  auto deliver = [&destination, id, message = std::move(message)](Parcel carried) mutable {
    message.parcel = std::move(carried);
    destination.put(id, std::move(message));
  };
  if (courier_ && route.wire() != nullptr) {
    courier_->send(route, std::move(parcel), std::move(deliver));
  } else {
    deliver(route.carry(parcel));
  }
}

Parcel Post::import(Parcel parcel, at::Device from, at::Device to) {
  if (from == to || parcel.tensors.empty()) {
    return parcel;
  }
  std::unique_ptr<Route>& route = imports_[ends(from, to)];
  if (!route) {
    route = std::make_unique<Route>(backend_, from, to, nullptr, trace_);
  }
  return route->carry(parcel);
}

int Post::carriers() const { return ferry_ ? ferry_->threads() : 0; }

void Post::put(const JobPtr& job) {
  if (ferry_) {
    ferry_->put(job);
  }
  for (int worker = 0; worker < setup_.workers(); ++worker) {
    if (setup_.is_here(worker)) {
      inbox(worker).put(job);
    }
  }
}

void Post::close() {
  for (Inbox& each : inboxes_) {
    each.close();
  }
  if (ferry_) {
    ferry_->close();
  }
}

void Post::stop() {
  if (ferry_) {
    ferry_->stop();
  }
}

void Post::synchronize() {
  if (ferry_) {
    ferry_->synchronize();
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
