#include "runtime/remote/connection.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros.h>

#include "runtime/remote/mail.h"

namespace millrace {

Connection::Connection(World& world, const std::string& name, const std::vector<int>& ranks,
                       Backend& backend, at::Device device)
    : backend_(backend),
      stream_(backend.new_stream(device, Backend::Purpose::transfer)),
      host_(world.connect(name + "/host", ranks)) {
  if (device.is_cpu()) {
    return;
  }
  // NCCL connects on first use, with a handshake that must not fall among running stages.
  stream_->run([&] {
    gpus_ = backend.join(world.meeting(name + "/gpus", ranks));
    const auto kind = at::TensorOptions(backend.memory_of(device));
    gpus_->all_reduce(at::zeros({1}, kind.dtype(at::kFloat)));
    if (ranks.size() == 2) {
      gpus_->exchange(Tensors{at::zeros({1}, kind.dtype(at::kByte))},
                      Tensors{at::zeros({1}, kind.dtype(at::kByte))});
    }
  });
  synchronize();
}

std::vector<Message> Connection::exchange(const std::vector<Message>& messages, bool expects) {
  Letter letter{Json::array()};
  for (const Message& message : messages) {
    open(message.parcel, *stream_);
    letter.text.push_back(enclose(message, letter));
  }
  std::optional<Letter> answer;
  stream_->run([&] {
    answer = swap_letters({*host_, gpus_.get(), backend_.memory_of(stream_->device()), &habits_},
                          messages.empty() ? nullptr : &letter, expects);
  });
  std::vector<Message> received;
  if (answer) {
    const EventPtr ready = stream_->record();
    for (const Json& each : answer->text) {
      received.emplace_back(enclosed_message(each, *answer)).parcel.ready = ready;
    }
  }
  return received;
}

Message Connection::all_reduce(Message message) {
  // What the host has to know goes by the host.
  std::vector<bool>& marks = message.has_gradient;
  marks.push_back(message.skip_batch);
  const at::Tensor counts = at::empty({std::ssize(marks)}, at::kInt);
  std::ranges::copy(marks, counts.mutable_data_ptr<int>());
  host_->all_reduce(counts);
  std::copy_n(counts.const_data_ptr<int>(), marks.size(), marks.begin());
  message.skip_batch = marks.back();
  marks.pop_back();

  open(message.parcel, *stream_);
  stream_->run([&] {
    for (const at::Tensor& flat : message.parcel.tensors) {
      if (flat.numel() > 0) {
        (gpus_ ? gpus_ : host_)->all_reduce(flat.is_complex() ? at::view_as_real(flat) : flat);
      }
    }
  });
  message.parcel.ready = stream_->record();
  return message;
}

void Connection::synchronize() {
  stream_->synchronize();
  if (gpus_) {
    gpus_->check();
  }
}

void Connection::close() noexcept {
  host_->close();
  if (gpus_) {
    gpus_->close();
  }
}

}  // namespace millrace
