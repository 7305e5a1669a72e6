#include "runtime/comm/route.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>

#include "runtime/util/tensors.h"

namespace millrace {

std::int64_t Payload::bytes() const {
  std::int64_t total = 0;
  for (const at::Tensor& tensor : tensors) {
    total += tensor.defined() ? tensor.numel() * tensor.element_size() : 0;
  }
  return total;
}

void open(const Payload& payload, Stream& stream) {
  stream.wait(payload.ready);
  for (const at::Tensor& tensor : payload.tensors) {
    if (tensor.defined()) {
      stream.retain(tensor);
    }
  }
}

Route::Route(Backend& backend, at::Device from, at::Device to,
             std::shared_ptr<Communicator> communicator, Trace* trace)
    : backend_(backend),
      from_(from),
      to_(to),
      sender_(backend.new_stream(from.is_cpu() ? to : from, Backend::Purpose::transfer)),
      receiver_(to.is_cpu() || to == sender_->device()
                    ? sender_
                    : backend.new_stream(to, Backend::Purpose::transfer)),
      communicator_(std::move(communicator)) {
  if (communicator_) {
    // NCCL connects a pair on first use, with a handshake that must not fall among running stages.
    Payload greeting;
    sender_->run([&] {
      const auto byte = at::TensorOptions(backend.memory_of(from)).dtype(at::kByte);
      greeting.tensors = {at::zeros({1}, byte)};
    });
    carry(greeting);
    synchronize();
  }
  if (trace != nullptr) {
    stopwatch_.emplace(communicator_ ? *receiver_ : *sender_, trace,
                       from.str() + " to " + to.str());
  }
}

void Route::transfer(const Payload& payload, c10::function_ref<void()> issue) {
  if (stopwatch_) {
    stopwatch_->time({.name = communicator_ ? "nccl" : "copy", .bytes = payload.bytes()}, issue);
  } else {
    issue();
  }
}

at::Tensor Route::allocate_like(const at::Tensor& tensor) const {
  return to_.is_cpu() ? backend_.pinned_like(tensor, at::MemoryFormat::Preserve)
                      : at::empty_like(tensor, tensor.options().device(backend_.memory_of(to_)));
}

Payload Route::carry(const Payload& payload, bool channels_last) {
  const auto travels = [memory = backend_.memory_of(from_)](const at::Tensor& tensor) {
    return tensor.defined() && tensor.device() == memory;
  };
  open(payload, *sender_);
  std::vector<at::Tensor> sources;
  sender_->run([&] {
    for (const at::Tensor& tensor : payload.tensors) {
      if (travels(tensor)) {
        const at::Tensor plain = tensor.resolve_conj().resolve_neg();
        sources.push_back(plain.is_non_overlapping_and_dense() ? plain : plain.clone());
      }
    }
  });
  std::vector<at::Tensor> copies;
  receiver_->run([&] {
    for (const at::Tensor& source : sources) {
      copies.push_back(allocate_like(source));
    }
  });

  Payload result;
  if (communicator_) {
    // A receive that started before its data was there would spin on the GPU.
    receiver_->wait(payload.ready);
    transfer(payload, [&] { communicator_->transmit(sources, *sender_, copies, *receiver_); });
    result.ready = receiver_->record();
  } else {
    if (sender_ != receiver_) {
      // Even fresh memory may still be in use on the stream that allocated it.
      sender_->wait(receiver_->record());
    }
    const auto copy_all = [&] {
      for (std::size_t i = 0; i < sources.size(); ++i) {
        copies[i].copy_(sources[i], /*non_blocking=*/true);
      }
    };
    transfer(payload, [&] { receiver_->run([&] { sender_->run(copy_all); }); });
    result.ready = sender_->record();
  }

  if (channels_last) {
    receiver_->wait(result.ready);
    receiver_->run([&] {
      for (at::Tensor& copy : copies) {
        copy = placed(copy, copy.device(), channels_last, /*copy=*/false);
      }
    });
    result.ready = receiver_->record();
  }

  auto copy = copies.begin();
  for (const at::Tensor& tensor : payload.tensors) {
    result.tensors.push_back(travels(tensor) ? *copy++ : tensor);
  }
  return result;
}

void Route::synchronize() {
  sender_->synchronize();
  receiver_->synchronize();
  if (stopwatch_) {
    stopwatch_->pause();
  }
}

std::unique_ptr<Route> connect(Backend& backend, at::Device from, at::Device to, Link link,
                               Trace* trace) {
  const bool between_gpus = !from.is_cpu() && !to.is_cpu();
  if (from == to && (!between_gpus || link == Link::automatic)) {
    return nullptr;
  }
  return std::make_unique<Route>(
      backend, from, to, between_gpus && link != Link::copy ? backend.connect({from, to}) : nullptr,
      trace);
}

}  // namespace millrace
