#include "runtime/engine/remote_transport.h"

#include <fmt/format.h>

#include <algorithm>

#include "runtime/device/threads.h"
#include "runtime/util/errors.h"

namespace millrace {

RemoteTransport::RemoteTransport(const PipelineSpec& spec, Backend& backend,
                                 ControlChannel& channel, std::vector<Inbox>& inboxes,
                                 JobTracker& tracker, ControlChannel::OnFailure on_failure)
    : spec_(spec),
      placement_(spec.placement),
      world_(channel.world()),
      inboxes_(inboxes),
      tracker_(tracker),
      on_failure_(std::move(on_failure)),
      replica_ranks_(placement_.stages()) {
  for (int worker = 0; worker < placement_.workers(); ++worker) {
    Ranks& ranks = replica_ranks_[worker % placement_.stages()];
    if (ranks.empty() || ranks.back() != placement_.ranks[worker]) {
      ranks.push_back(placement_.ranks[worker]);
    }
  }
  const std::vector<int> here = placement_.workers_here();
  // All processes go through one list, so that none waits for another in a ring.
  for (const Ranks& ranks : groups()) {
    if (std::ranges::count(ranks, placement_.rank) == 0) {
      continue;
    }
    for (std::size_t i = 0; i < ranks.size(); ++i) {
      const int next = ranks[(i + 1) % ranks.size()];
      if (ranks[i] == placement_.rank || next == placement_.rank) {
        world_.watch(ranks[i] == placement_.rank ? next : ranks[i]);
      }
    }
    const at::Device device = placement_.devices[here.front()];
    TransferQueue& queue =
        queues_.empty() || device.is_cpu() ? queues_.emplace_back() : queues_.back();
    for (const int worker : here) {
      queue.outboxes.try_emplace(worker);
    }
    endpoints_[ranks] = {
        std::make_unique<Connection>(world_, channel.name(), ranks, backend, device), &queue};
  }
  for (TransferQueue& queue : queues_) {
    queue.thread = start_helper_thread("transfers", [this, &queue] { work(queue); });
  }
}

RemoteTransport::~RemoteTransport() { stop(); }

RemoteTransport::Ranks RemoteTransport::ranks_of(int worker, int other) const {
  const auto [low, high] = std::minmax(placement_.ranks[worker], placement_.ranks[other]);
  return low == high ? Ranks{low} : Ranks{low, high};
}

std::set<RemoteTransport::Ranks> RemoteTransport::groups() const {
  std::set<Ranks> all(replica_ranks_.begin(), replica_ranks_.end());
  for (const auto& [from, to] : spec_.connected_workers()) {
    all.insert(ranks_of(from, to));
  }
  std::erase_if(all, [](const Ranks& ranks) { return ranks.size() < 2; });
  return all;
}

void RemoteTransport::put(const JobPtr& job) {
  for (TransferQueue& queue : queues_) {
    queue.jobs.put(job);
  }
}

void RemoteTransport::send(int from_worker, int to_worker, const MessageId& id, Message message) {
  endpoints_.at(ranks_of(from_worker, to_worker))
      .queue->outboxes.at(from_worker)
      .put(id, std::move(message));
}

void RemoteTransport::all_reduce(int worker, Message message) {
  endpoints_.at(replica_ranks_[worker % placement_.stages()])
      .queue->outboxes.at(worker)
      .put(gradient_sum_from(worker), std::move(message));
}

void RemoteTransport::work(TransferQueue& queue) {
  try {
    while (true) {
      const JobPtr job = queue.jobs.take_job();
      for (const Transfer& transfer : job->step_program->transfers) {
        transfer.action->op == Op::exchange ? exchange(transfer, queue)
                                            : reduce(transfer.stage, queue);
      }
      tracker_.finish(*job);
    }
  } catch (const Stopped&) {
    return;
  } catch (const Error&) {
    on_failure_(std::current_exception());
  } catch (...) {
    fail_unless_explained(std::current_exception());
  }
}

void RemoteTransport::exchange(const Transfer& transfer, TransferQueue& queue) {
  const Action& action = *transfer.action;
  const int first = placement_.worker_of(transfer.replica, transfer.stage);
  const int second = placement_.worker_of(transfer.replica, peer_of(spec_.topology, action));
  if (placement_.is_here(first) == placement_.is_here(second)) {
    return;
  }
  const Endpoint& endpoint = endpoints_.at(ranks_of(first, second));
  if (endpoint.queue != &queue) {
    return;
  }
  const int worker = placement_.is_here(first) ? first : second;
  const std::vector<MessageId>& sent = worker == first ? action.out : action.in;
  const std::vector<MessageId>& awaited = worker == first ? action.in : action.out;

  std::vector<Message> messages;
  for (const MessageId& id : sent) {
    messages.push_back(queue.outboxes.at(worker).take(id));
  }
  if (!messages.empty()) {
    confirm_received();
  }
  messages = endpoint.connection->exchange(messages, !awaited.empty());
  for (std::size_t i = 0; i < awaited.size(); ++i) {
    inboxes_[worker].put(awaited[i], std::move(messages.at(i)));
  }
}

void RemoteTransport::reduce(int stage, TransferQueue& queue) {
  const auto found = endpoints_.find(replica_ranks_[stage]);
  if (found == endpoints_.end() || found->second.queue != &queue) {
    return;
  }
  const int worker = placement_.workers_here(stage).front();
  const MessageId id = gradient_sum_from(worker);
  Message own = queue.outboxes.at(worker).take(id);
  confirm_received();
  inboxes_[worker].put(id, found->second.connection->all_reduce(std::move(own)));
}

void RemoteTransport::confirm_received() {
  for (const auto& [ranks, endpoint] : endpoints_) {
    endpoint.connection->confirm_received();
  }
}

void RemoteTransport::fail_unless_explained(const std::exception_ptr& failure) {
  // A peer that has failed or died closes its connections, and the cause comes another way.
  constexpr std::chrono::seconds kTimeForTheCause{3};
  if (std::unique_lock lock(closing_);
      has_closed_.wait_for(lock, kTimeForTheCause, [this] { return is_closed_; })) {
    return;
  }
  on_failure_(std::make_exception_ptr(Error(fmt::format(
      "a transfer of {} failed: {}", world_.name_of(placement_.rank), message_of(failure)))));
}

void RemoteTransport::check() try {
  for (const auto& [ranks, endpoint] : endpoints_) {
    endpoint.connection->check();
  }
} catch (...) {
  fail_unless_explained(std::current_exception());
  throw Stopped();
}

void RemoteTransport::synchronize() try {
  for (const auto& [ranks, endpoint] : endpoints_) {
    endpoint.connection->synchronize();
  }
} catch (...) {
  // A failure comes out of the job tracker, with its cause.
  fail_unless_explained(std::current_exception());
}

void RemoteTransport::close() {
  const std::lock_guard lock(closing_);
  if (std::exchange(is_closed_, true)) {
    return;
  }
  has_closed_.notify_all();
  for (TransferQueue& queue : queues_) {
    queue.jobs.close();
    for (auto& [worker, outbox] : queue.outboxes) {
      outbox.close();
    }
  }
  // All at once: aborting one NCCL communicator may wait for the kernels of another.
  std::vector<std::jthread> closers;
  closers.reserve(endpoints_.size());
  for (const auto& [ranks, endpoint] : endpoints_) {
    closers.emplace_back(&Connection::close, endpoint.connection.get());
  }
}

void RemoteTransport::stop() {
  close();
  for (TransferQueue& queue : queues_) {
    queue.thread = {};
  }
}

}  // namespace millrace
