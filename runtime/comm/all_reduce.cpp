#include "runtime/comm/all_reduce.h"

#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros.h>

namespace millrace {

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
