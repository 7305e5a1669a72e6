#include "runtime/comm/control_channel.h"

#include "runtime/util/interrupt.h"

namespace millrace {
namespace {

struct Failed {
  std::exception_ptr failure;

  friend auto fields_of(Failed& self) { return std::tie(self.failure); }
};

}  // namespace

ControlChannel::ControlChannel(World& world) : world_(world) {
  world.listen(topic_, {[this](int rank, Packet packet) { take(rank, std::move(packet)); },
                        [this](const std::exception_ptr& failure) { take_failure(failure); }});
}

ControlChannel::~ControlChannel() {
  close();
  world_.stop_listening(topic_);
}

void ControlChannel::on_failure(OnFailure handler) {
  const std::lock_guard handlers(handlers_mutex_);
  on_failure_ = std::move(handler);
  std::unique_lock lock(mutex_);
  if (const std::exception_ptr earlier = failure_; earlier && on_failure_) {
    lock.unlock();
    on_failure_(earlier);
  }
}

void ControlChannel::fail(const std::exception_ptr& failure) {
  const std::lock_guard lock(mutex_);
  if (failure_ || is_closed_) {
    return;
  }
  failure_ = failure;
  changed_.notify_all();
  world_.leads() ? send_to_all(Failed{failure}) : send(0, Failed{failure});
}

void ControlChannel::throw_if_failed() const {
  const std::lock_guard lock(mutex_);
  if (failure_) {
    std::rethrow_exception(failure_);
  }
}

void ControlChannel::close() {
  {
    const std::lock_guard handlers(handlers_mutex_);
    on_failure_ = {};
    handlers_.clear();
  }
  const std::lock_guard lock(mutex_);
  if (world_.leads() && !std::exchange(is_closed_, true)) {
    send_to_all(Closed());
  }
}

bool ControlChannel::is_closed() const {
  const std::lock_guard lock(mutex_);
  return is_closed_;
}

ControlChannel::Received ControlChannel::next_from(int rank) {
  std::unique_lock lock(mutex_);
  std::deque<Received>& queue = received_[rank];
  try {
    wait_interruptibly(changed_, lock, [&] { return !queue.empty() || failure_ || is_closed_; });
  } catch (const Interrupted&) {
    // The message would be taken for the answer to a later call.
    take_failure(
        std::make_exception_ptr(Error(world_.name_of(world_.rank()) + " was interrupted")));
    throw;
  }
  if (queue.empty() && failure_) {
    std::rethrow_exception(failure_);
  }
  if (queue.empty()) {
    return {typeid(Closed).name(), {}};
  }
  Received next = std::move(queue.front());
  queue.pop_front();
  return next;
}

void ControlChannel::take(int rank, Packet packet) try {
  const std::string type = packet.header.at(0);
  packet.header = Json(std::move(packet.header.at(1)));
  if (type == typeid(Failed).name()) {
    take_failure(deserialize<Failed>(packet).failure);
    return;
  }
  if (type == typeid(Closed).name()) {
    {
      const std::lock_guard lock(mutex_);
      is_closed_ = true;
      changed_.notify_all();
    }
    // This reaches only the handler, which stops whatever waits for rank 0.
    take_failure(std::make_exception_ptr(Error("rank 0 has ended this work")));
    return;
  }
  if (const std::lock_guard handlers(handlers_mutex_); handlers_.contains(type)) {
    handlers_.at(type)(rank, packet);
    return;
  }
  const std::lock_guard lock(mutex_);
  received_[rank].push_back({type, std::move(packet)});
  changed_.notify_all();
} catch (...) {
  take_failure(std::current_exception());
}

void ControlChannel::take_failure(const std::exception_ptr& failure) {
  fail(failure);
  const std::lock_guard handlers(handlers_mutex_);
  if (on_failure_) {
    on_failure_(failure);
  }
}

}  // namespace millrace
