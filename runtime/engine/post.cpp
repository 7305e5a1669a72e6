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
  for (const auto& [from, to] : blueprint.message_ways()) {
    connect(from, to, blueprint);
  }
  for (int stage = 0; setup_.trained_by != nullptr && stage < setup_.stages(); ++stage) {
    const std::vector<int> replicas = setup_.workers_here(stage);
    if (setup_.all_reduces_in_one_process(stage, blueprint.options.link)) {
      std::vector<at::Device> gpus;
      for (const int worker : replicas) {
        gpus.push_back(setup_.devices[worker]);
      }
      reductions_.try_emplace(stage, backend, gpus);
      continue;
    }
    for (const int worker : replicas) {
      connect(worker, replicas.front(), blueprint);
      connect(replicas.front(), worker, blueprint);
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

  std::vector<Wire*> wires;
  for (auto& [ends, route] : routes_) {
    if (route->wire() != nullptr) {
      wires.push_back(route->wire());
    }
  }
  for (auto& [stage, reduction] : reductions_) {
    wires.push_back(reduction.all_reduce.wire());
  }
  if (!wires.empty()) {
    courier_.emplace(std::move(wires), on_failure);
  }
}

Post::~Post() = default;

void Post::connect(int from_worker, int to_worker, const Blueprint& blueprint) {
  const at::Device from = setup_.devices[from_worker];
  const at::Device to = setup_.devices[to_worker];
  if (from_worker == to_worker || !setup_.is_here(from_worker) || !setup_.is_here(to_worker) ||
      routes_.contains(ends(from, to))) {
    return;
  }
  // Across processes, a process has one GPU, and only the ferry may use NCCL on it.
  Link link = setup_.processes() == 1 ? blueprint.options.link : Link::automatic;
  if (link == Link::automatic && blueprint.plan.peer_copies && from != to) {
    link = Link::copy;
  }
  if (std::unique_ptr<Route> route = millrace::connect(backend_, from, to, link, trace_)) {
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
  ferry_ ? ferry_->send_to_all_reduce(worker, std::move(message))
         : all_reduce_here(worker, std::move(message));
}

void Post::all_reduce_here(int worker, Message message) {
  Reduction& reduction = reductions_.at(worker % setup_.stages());
  const std::lock_guard lock(reduction.mutex);
  reduction.terms.emplace(worker, std::move(message));
  if (std::ssize(reduction.terms) < setup_.replicas) {
    return;
  }
  Message marks;
  std::vector<int> workers;
  std::vector<Parcel> parcels;
  for (auto& [sender, term] : std::exchange(reduction.terms, {})) {
    marks.add_marks_of(term);
    workers.push_back(sender);
    parcels.push_back(std::move(term.parcel));
  }
  courier_->sum(reduction.all_reduce, std::move(parcels),
                [this, marks, workers](std::vector<Parcel> sums) {
                  for (std::size_t i = 0; i < workers.size(); ++i) {
                    Message sum = marks;
                    sum.parcel = std::move(sums[i]);
                    inbox(workers[i]).put(gradient_sum_from(workers[i]), std::move(sum));
                  }
                });
}

void Post::check() {
  if (ferry_) {
    ferry_->check();
  }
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

Parcel Post::import(Parcel parcel, at::Device from, at::Device to, bool channels_last) {
  if (from == to || parcel.tensors.empty()) {
    return parcel;
  }
  std::unique_ptr<Route>& route = imports_[ends(from, to)];
  if (!route) {
    route = std::make_unique<Route>(backend_, from, to, nullptr, trace_);
  }
  return route->carry(parcel, channels_last);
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
