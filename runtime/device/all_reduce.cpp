#include "runtime/device/all_reduce.h"

#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros.h>

namespace millrace {

AllReduce::AllReduce(Backend& backend, const std::vector<at::Device>& gpus)
    : wire_(backend.connect(gpus)) {
  std::vector<Parcel> greetings;
  for (const at::Device gpu : gpus) {
    Parcel& greeting = greetings.emplace_back();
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

std::vector<Parcel> AllReduce::sum(std::vector<Parcel> parcels) {
  for (std::size_t gpu = 0; gpu < streams_.size(); ++gpu) {
    open(parcels[gpu], *streams_[gpu]);
    // A kernel that started before the others' data was there would spin on its GPU.
    for (const Parcel& other : parcels) {
      streams_[gpu]->wait(other.ready);
    }
  }
  for (std::size_t i = 0; i < parcels.front().tensors.size(); ++i) {
    std::vector<at::Tensor> terms;
    for (const Parcel& parcel : parcels) {
      const at::Tensor& term = parcel.tensors[i];
      terms.push_back(term.is_complex() ? at::view_as_real(term) : term);
    }
    wire_->all_reduce(terms, streams_);
  }
  for (std::size_t gpu = 0; gpu < streams_.size(); ++gpu) {
    parcels[gpu].ready = streams_[gpu]->record();
  }
  return parcels;
}

void AllReduce::synchronize() {
  for (const std::unique_ptr<Stream>& stream : streams_) {
    stream->synchronize();
  }
}

}  // namespace millrace
