#include "runtime/engine/reduction.h"

#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_foreach_zero.h>
#include <ATen/ops/empty.h>

#include <map>

namespace millrace {
namespace {

/// A place for each weight's gradient in one tensor of its dtype.
class FlatGradients {
 public:
  explicit FlatGradients(const Tensors& weights) : weights_(weights) {
    for (const at::Tensor& weight : weights) {
      std::int64_t& size = sizes_[weight.scalar_type()];
      offsets_.push_back(std::exchange(size, size + weight.numel()));
    }
  }

  [[nodiscard]] Tensors allocate() const {
    Tensors flats;
    for (const auto& [type, size] : sizes_) {
      flats.push_back(at::empty({size}, weights_.front().options().dtype(type)));
    }
    return flats;
  }

  /// A weight without a gradient gets zeros.
  void fill(const Tensors& flats, const Tensors& gradients) const {
    Tensors places;
    Tensors present;
    Tensors gaps;
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      (gradients[i].defined() ? places : gaps).push_back(place_of(i, flats));
      if (gradients[i].defined()) {
        present.push_back(gradients[i]);
      }
    }
    if (!places.empty()) {
      at::_foreach_copy_(places, present);
    }
    if (!gaps.empty()) {
      at::_foreach_zero_(gaps);
    }
  }

  [[nodiscard]] at::Tensor place_of(std::size_t index, const Tensors& flats) const {
    const at::Tensor& weight = weights_[index];
    return flats[std::distance(sizes_.begin(), sizes_.find(weight.scalar_type()))].as_strided(
        weight.sizes(), weight.strides(), offsets_[index]);
  }

 private:
  const Tensors& weights_;
  std::map<at::ScalarType, std::int64_t> sizes_;
  std::vector<std::int64_t> offsets_;
};

void add_to(Message& sum, const Message& part) {
  if (!sum.payload.tensors.empty()) {
    at::_foreach_add_(sum.payload.tensors, part.payload.tensors);
  }
  sum.merge_flags(part);
}

Message sum_over_replicas(Message own, const Placement& placement, int worker, Router& router,
                          Stream& stream) {
  const auto receive_from = [&](int sender) {
    Message message = router.inbox(worker).take(gradient_sum_from(sender));
    open(message.payload, stream);
    return message;
  };
  const auto send_to = [&](int receiver) {
    own.payload.ready = stream.record();
    router.send(worker, receiver, gradient_sum_from(worker), own);
  };

  const auto all_reduce = [&] {
    own.payload.ready = stream.record();
    router.all_reduce(worker, std::move(own));
    return receive_from(worker);
  };

  const int stage = worker % placement.stages();
  if (router.all_reduces_here(stage)) {
    return all_reduce();
  }
  const std::vector<int> here = placement.workers_here(stage);
  if (worker != here.front()) {
    send_to(here.front());
    return receive_from(here.front());
  }
  for (const int other : std::span(here).subspan(1)) {
    add_to(own, receive_from(other));
  }
  if (std::ssize(here) < placement.replicas) {
    own = all_reduce();
  }
  std::ranges::for_each(std::span(here).subspan(1), send_to);
  return own;
}

}  // namespace

void reduce_gradients(const Placement& placement, int worker, std::deque<Chunk>& chunks,
                      Router& router, Stream& stream) {
  Tensors weights;
  Tensors gradients;
  Message own;
  for (Chunk& chunk : chunks) {
    own.skip = std::max(own.skip, chunk.skip());
    for (const int index : chunk.trainable()) {
      weights.push_back(chunk.state().data()[index]);
    }
    std::ranges::move(chunk.optimizer().take_gradients(chunk.trainable()),
                      std::back_inserter(gradients));
  }
  const FlatGradients flats(weights);
  own.payload.tensors = flats.allocate();
  flats.fill(own.payload.tensors, gradients);
  std::ranges::transform(gradients, std::back_inserter(own.has_gradient), &at::Tensor::defined);
  gradients.clear();

  const Message sum = sum_over_replicas(std::move(own), placement, worker, router, stream);
  std::size_t next = 0;
  for (Chunk& chunk : chunks) {
    const std::vector<int> indices = chunk.trainable();
    Tensors sums;
    for (const std::size_t end = next + indices.size(); next < end; ++next) {
      sums.push_back(sum.has_gradient[next] ? flats.place_of(next, sum.payload.tensors)
                                            : at::Tensor());
    }
    // It copies them, as it does any gradient whose memory has another owner.
    chunk.optimizer().add(indices, std::move(sums));
    chunk.skip_for(sum.skip);
  }
}

}  // namespace millrace
