#include "runtime/remote/ferry.h"

#include <fmt/format.h>

#include <algorithm>

#include "runtime/device/threads.h"
#include "runtime/util/errors.h"

namespace millrace {

Ferry::Ferry(const Blueprint& blueprint, Backend& backend, Liaison& liaison,
             std::vector<Inbox>& inboxes, Ledger& ledger, Liaison::OnFailure on_failure)
    : blueprint_(blueprint),
      setup_(blueprint.setup),
      world_(liaison.world()),
      inboxes_(inboxes),
      ledger_(ledger),
      on_failure_(std::move(on_failure)),
      replica_ranks_(setup_.stages()) {
  for (int worker = 0; worker < setup_.workers(); ++worker) {
    Ranks& ranks = replica_ranks_[worker % setup_.stages()];
    if (ranks.empty() || ranks.back() != setup_.ranks[worker]) {
      ranks.push_back(setup_.ranks[worker]);
    }
  }
  const std::vector<int> here = setup_.workers_here();
  // All processes go through one list, so that none waits for another in a ring.
  for (const Ranks& ranks : circles()) {
    if (std::ranges::count(ranks, setup_.rank) == 0) {
      continue;
    }
    for (std::size_t i = 0; i < ranks.size(); ++i) {
      const int next = ranks[(i + 1) % ranks.size()];
      if (ranks[i] == setup_.rank || next == setup_.rank) {
        world_.keep_in_touch(ranks[i] == setup_.rank ? next : ranks[i]);
      }
    }
    const at::Device device = setup_.devices[here.front()];
    Lane& lane = lanes_.empty() || device.is_cpu() ? lanes_.emplace_back() : lanes_.back();
    for (const int worker : here) {
      lane.outboxes.try_emplace(worker);
    }
    piers_[ranks] = {std::make_unique<Connection>(world_, liaison.name(), ranks, backend, device),
                     &lane};
  }
  for (Lane& lane : lanes_) {
    lane.thread = start_helper_thread("ferry", [this, &lane] { work(lane); });
  }
}

Ferry::~Ferry() { stop(); }

Ferry::Ranks Ferry::ranks_of(int worker, int other) const {
  const auto [low, high] = std::minmax(setup_.ranks[worker], setup_.ranks[other]);
  return low == high ? Ranks{low} : Ranks{low, high};
}

std::set<Ferry::Ranks> Ferry::circles() const {
  std::set<Ranks> all(replica_ranks_.begin(), replica_ranks_.end());
  for (const auto& [from, to] : blueprint_.message_ways()) {
    all.insert(ranks_of(from, to));
  }
  std::erase_if(all, [](const Ranks& ranks) { return ranks.size() < 2; });
  return all;
}

void Ferry::put(const JobPtr& job) {
  for (Lane& lane : lanes_) {
    lane.jobs.put(job);
  }
}

void Ferry::send(int from_worker, int to_worker, const MessageId& id, Message message) {
  piers_.at(ranks_of(from_worker, to_worker))
      .lane->outboxes.at(from_worker)
      .put(id, std::move(message));
}

void Ferry::send_to_all_reduce(int worker, Message message) {
  piers_.at(replica_ranks_[worker % setup_.stages()])
      .lane->outboxes.at(worker)
      .put(gradient_sum_from(worker), std::move(message));
}

void Ferry::work(Lane& lane) {
  try {
    while (true) {
      const JobPtr job = lane.jobs.take_job();
      for (const Transfer& transfer : job->agenda->transfers) {
        transfer.action->op == Op::exchange ? exchange(transfer, lane)
                                            : reduce(transfer.stage, lane);
      }
      ledger_.finish(*job);
    }
  } catch (const Stopped&) {
    return;
  } catch (const Error&) {
    on_failure_(std::current_exception());
  } catch (...) {
    fail_unless_explained(std::current_exception());
  }
}

void Ferry::exchange(const Transfer& transfer, Lane& lane) {
  const Action& action = *transfer.action;
  const int first = setup_.worker_of(transfer.replica, transfer.stage);
  const int second = setup_.worker_of(transfer.replica, peer_of(blueprint_.topology, action));
  if (setup_.is_here(first) == setup_.is_here(second)) {
    return;
  }
  const Pier& pier = piers_.at(ranks_of(first, second));
  if (pier.lane != &lane) {
    return;
  }
  const int worker = setup_.is_here(first) ? first : second;
  const std::vector<MessageId>& sent = worker == first ? action.out : action.in;
  const std::vector<MessageId>& awaited = worker == first ? action.in : action.out;

  std::vector<Message> messages;
  for (const MessageId& id : sent) {
    messages.push_back(lane.outboxes.at(worker).take(id));
  }
  if (!messages.empty()) {
    confirm_received();
  }
  messages = pier.connection->exchange(messages, !awaited.empty());
  for (std::size_t i = 0; i < awaited.size(); ++i) {
    inboxes_[worker].put(awaited[i], std::move(messages.at(i)));
  }
}

void Ferry::reduce(int stage, Lane& lane) {
  const auto found = piers_.find(replica_ranks_[stage]);
  if (found == piers_.end() || found->second.lane != &lane) {
    return;
  }
  const int worker = setup_.workers_here(stage).front();
  const MessageId id = gradient_sum_from(worker);
  Message own = lane.outboxes.at(worker).take(id);
  confirm_received();
  inboxes_[worker].put(id, found->second.connection->all_reduce(std::move(own)));
}

void Ferry::confirm_received() {
  for (const auto& [ranks, pier] : piers_) {
    pier.connection->confirm_received();
  }
}

void Ferry::fail_unless_explained(const std::exception_ptr& failure) {
  // A peer that has failed or died closes its connections, and the cause comes another way.
  constexpr std::chrono::seconds kPatience{3};
  if (std::unique_lock lock(closing_);
      has_closed_.wait_for(lock, kPatience, [this] { return is_closed_; })) {
    return;
  }
  on_failure_(std::make_exception_ptr(Error(fmt::format(
      "a transfer of {} failed: {}", world_.name_of(setup_.rank), message_of(failure)))));
}

void Ferry::check() try {
  for (const auto& [ranks, pier] : piers_) {
    pier.connection->check();
  }
} catch (...) {
  fail_unless_explained(std::current_exception());
  throw Stopped();
}

void Ferry::synchronize() try {
  for (const auto& [ranks, pier] : piers_) {
    pier.connection->synchronize();
  }
} catch (...) {
  // A failure comes out of the ledger, with its cause.
  fail_unless_explained(std::current_exception());
}

void Ferry::close() {
  const std::lock_guard lock(closing_);
  if (std::exchange(is_closed_, true)) {
    return;
  }
  has_closed_.notify_all();
  for (Lane& lane : lanes_) {
    lane.jobs.close();
    for (auto& [worker, outbox] : lane.outboxes) {
      outbox.close();
    }
  }
  // All at once: aborting one NCCL communicator may wait for the kernels of another.
  std::vector<std::jthread> closers;
  closers.reserve(piers_.size());
  for (const auto& [ranks, pier] : piers_) {
    closers.emplace_back(&Connection::close, pier.connection.get());
  }
}

void Ferry::stop() {
  close();
  for (Lane& lane : lanes_) {
    lane.thread = {};
  }
}

}  // namespace millrace
