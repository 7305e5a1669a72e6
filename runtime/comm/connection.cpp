#include "runtime/comm/connection.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <stdexcept>

#include "runtime/comm/comm_thread.h"
#include "runtime/comm/serialize.h"

namespace millrace {

Connection::Connection(World& world, const std::string& name, const std::vector<int>& ranks,
                       Backend& backend, at::Device device)
    : backend_(backend),
      ranks_(ranks),
      stream_(backend.new_stream(device, Backend::Purpose::transfer)),
      host_(world.connect(name + "/host", ranks)) {
  if (device.is_cpu()) {
    return;
  }
  if (!reuse_gpus()) {
    join_gpus(world, name + "/gpus");
  }
  synchronize();
}

Connection::~Connection() {
  if (gpus_ && is_idle_) {
    backend_.idle_groups().put({stream_->device().index(), ranks_},
                               std::make_unique<IdleProcessGroup>(std::move(gpus_), signature_));
  }
}

bool Connection::reuse_gpus() {
  const std::unique_ptr<IdleProcessGroup> idle =
      backend_.idle_groups().take({stream_->device().index(), ranks_});
  const at::Tensor signatures = at::zeros({std::ssize(ranks_)}, at::kLong);
  const std::span all(signatures.mutable_data_ptr<std::int64_t>(), ranks_.size());
  all[std::ranges::find(ranks_, rank()) - ranks_.begin()] = idle ? idle->signature : 0;
  host_->all_reduce(signatures);
  if (!idle || std::ranges::count(all, idle->signature) < std::ssize(all)) {
    return false;
  }
  gpus_ = std::move(idle->group);
  signature_ = idle->signature;
  return true;
}

void Connection::join_gpus(World& world, const std::string& name) {
  // Never 0, and with room to count transfers.
  signature_ = static_cast<std::int64_t>(std::hash<std::string>()(name) >> 2U) + 1;
  // NCCL connects on first use, with a handshake that must not fall among running stages.
  stream_->run([&] {
    gpus_ = backend_.join(world.group_options(name, ranks_));
    const auto kind = at::TensorOptions(backend_.memory_of(stream_->device()));
    for (const std::int64_t size : kWarmUpSizes) {
      gpus_->all_reduce(at::zeros({size}, kind.dtype(at::kFloat)));
    }
    if (ranks_.size() == 2) {
      gpus_->exchange(Tensors{at::zeros({1}, kind.dtype(at::kByte))},
                      Tensors{at::zeros({1}, kind.dtype(at::kByte))});
    }
  });
}

void Connection::begin_transfer() {
  const std::lock_guard lock(mutex_);
  if (is_closed_) {
    throw std::runtime_error("the connection has been closed");
  }
  is_idle_ = false;
  ++signature_;
}

Messages Connection::exchange(const Messages& messages, bool expects) {
  begin_transfer();
  for (const Message& message : messages) {
    open(message.payload, *stream_);
  }
  const Packet packet = serialize(messages);
  std::optional<Packet> answer;
  stream_->run([&] {
    answer =
        exchange_packets({*host_, gpus_.get(), backend_.memory_of(stream_->device()), &caches_},
                         messages.empty() ? nullptr : &packet, expects);
  });
  if (!answer) {
    return {};
  }
  last_received_ = stream_->record();
  auto received = deserialize<Messages>(*answer);
  for (Message& message : received) {
    message.payload.ready = last_received_;
  }
  return received;
}

Message Connection::all_reduce(Message message) {
  begin_transfer();
  // What the host has to know goes by the host.
  std::vector<bool>& flags = message.has_gradient;
  flags.push_back(message.skip == Skip::bad_gradient);
  flags.push_back(message.skip == Skip::bad_loss);
  const at::Tensor counts = at::empty({std::ssize(flags)}, at::kInt);
  std::ranges::copy(flags, counts.mutable_data_ptr<int>());
  host_->all_reduce(counts);
  std::copy_n(counts.const_data_ptr<int>(), flags.size(), flags.begin());
  for (const Skip reason : {Skip::bad_loss, Skip::bad_gradient}) {
    message.skip = std::max(message.skip, flags.back() ? reason : Skip::no);
    flags.pop_back();
  }

  open(message.payload, *stream_);
  stream_->run([&] {
    for (const at::Tensor& flat : message.payload.tensors) {
      if (flat.numel() > 0) {
        (gpus_ ? gpus_ : host_)->all_reduce(flat.is_complex() ? at::view_as_real(flat) : flat);
      }
    }
  });
  message.payload.ready = last_received_ = stream_->record();
  return message;
}

void Connection::check() const {
  if (gpus_) {
    gpus_->check();
  }
}

void Connection::confirm_received() {
  if (gpus_ && last_received_) {
    std::exchange(last_received_, nullptr)->wait();
    check();
  }
}

void Connection::synchronize() {
  stream_->synchronize();
  check();
  const std::lock_guard lock(mutex_);
  is_idle_ = is_idle_ || !is_closed_;
}

void Connection::close() noexcept {
  host_->close();
  std::unique_lock lock(mutex_);
  is_closed_ = true;
  if (gpus_ && !is_idle_) {
    lock.unlock();
    gpus_->close();
  }
}

}  // namespace millrace
