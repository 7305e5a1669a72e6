#include "runtime/comm/comm_thread.h"

#include <millrace/error.h>

#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros.h>
#include <fmt/format.h>

#include <algorithm>

#include "runtime/util/errors.h"

namespace millrace {
namespace {

constexpr std::chrono::milliseconds kWatchInterval{20};

}  // namespace

CommThread::CommThread(std::vector<Communicator*> communicators, OnFailure on_failure,
                       std::chrono::milliseconds timeout)
    : communicators_(std::move(communicators)),
      on_failure_(std::move(on_failure)),
      timeout_(timeout),
      thread_([this] { work(); }) {}

CommThread::~CommThread() { orders_.close(); }

void CommThread::send(Route& route, Payload payload, std::function<void(Payload)> deliver) {
  orders_.push([this, &route, payload = std::move(payload), deliver = std::move(deliver)] {
    Payload carried = route.carry(payload);
    follow(payload.ready, carried.ready);
    deliver(std::move(carried));
  });
}

void CommThread::sum(AllReduce& all_reduce, std::vector<Payload> payloads,
                     std::function<void(std::vector<Payload>)> deliver) {
  orders_.push([this, &all_reduce, payloads = std::move(payloads), deliver = std::move(deliver)] {
    std::vector<Payload> sums = all_reduce.sum(payloads);
    // The timeout starts only once every GPU's data is ready.
    for (const Payload& payload : payloads) {
      follow(payload.ready, payload.ready);
    }
    for (const Payload& sum : sums) {
      follow(payloads.back().ready, sum.ready);
    }
    deliver(std::move(sums));
  });
}

void CommThread::follow(EventPtr ready, EventPtr arrived) {
  if (under_way_.empty()) {
    last_progress_ = Clock::now();
  }
  under_way_.push_back({std::move(ready), std::move(arrived)});
}

void CommThread::work() {
  try {
    while (!orders_.closed()) {
      if (const auto order = under_way_.empty() ? orders_.pop() : orders_.pop(kWatchInterval)) {
        const std::lock_guard not_during_a_capture(capture_mutex());
        (*order)();
      }
      watch();
    }
    for (watch(); !under_way_.empty(); watch()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  } catch (...) {
    // First, so that nobody takes the data of an aborted transfer for a result.
    on_failure_(std::make_exception_ptr(
        Error("a transfer between GPUs failed: " + message_of(std::current_exception()))));
    std::ranges::for_each(communicators_, &Communicator::abort);
  }
}

void CommThread::watch() {
  const Clock::time_point now = Clock::now();
  while (!under_way_.empty() && under_way_.front().arrived->done()) {
    under_way_.pop_front();
    last_progress_ = now;
  }
  if (under_way_.empty()) {
    return;
  }
  std::ranges::for_each(communicators_, &Communicator::check);
  if (!under_way_.front().ready->done()) {
    last_progress_ = now;
  } else if (now - last_progress_ > timeout_) {
    throw Error(fmt::format("it has not arrived {} ms after its data was ready", timeout_.count()));
  }
}

AllReduce::AllReduce(Backend& backend, const std::vector<at::Device>& gpus)
    : communicator_(backend.connect(gpus)) {
  std::vector<Payload> greetings;
  for (const at::Device gpu : gpus) {
    Payload& greeting = greetings.emplace_back();
    streams_.emplace_back(backend.new_stream(gpu, Backend::Purpose::transfer))->run([&] {
      for (const std::int64_t size : kWarmUpSizes) {
        greeting.tensors.push_back(
            at::zeros({size}, at::TensorOptions(backend.memory_of(gpu)).dtype(at::kFloat)));
      }
    });
  }
  sum(std::move(greetings));
  synchronize();
}

std::vector<Payload> AllReduce::sum(std::vector<Payload> payloads) {
  for (std::size_t gpu = 0; gpu < streams_.size(); ++gpu) {
    open(payloads[gpu], *streams_[gpu]);
    // A kernel that started before the others' data was there would spin on its GPU.
    for (const Payload& other : payloads) {
      streams_[gpu]->wait(other.ready);
    }
  }
  for (std::size_t i = 0; i < payloads.front().tensors.size(); ++i) {
    std::vector<at::Tensor> terms;
    for (const Payload& payload : payloads) {
      const at::Tensor& term = payload.tensors[i];
      terms.push_back(term.is_complex() ? at::view_as_real(term) : term);
    }
    communicator_->all_reduce(terms, streams_);
  }
  for (std::size_t gpu = 0; gpu < streams_.size(); ++gpu) {
    payloads[gpu].ready = streams_[gpu]->record();
  }
  return payloads;
}

void AllReduce::synchronize() {
  for (const std::unique_ptr<Stream>& stream : streams_) {
    stream->synchronize();
  }
}

}  // namespace millrace
