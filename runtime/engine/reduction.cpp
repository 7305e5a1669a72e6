#include "runtime/engine/reduction.h"

#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/empty.h>

#include <map>

namespace millrace {
namespace {

/// A place for each weight's gradient in one tensor of its dtype.
class Flats {
 public:
  explicit Flats(const Tensors& weights) : weights_(weights) {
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
  if (!sum.parcel.tensors.empty()) {
    at::_foreach_add_(sum.parcel.tensors, part.parcel.tensors);
  }
  sum.skip_batch = sum.skip_batch || part.skip_batch;
  for (std::size_t i = 0; i < sum.has_gradient.size(); ++i) {
    sum.has_gradient[i] = sum.has_gradient[i] || part.has_gradient[i];
  }
}

Message sum_over_replicas(Message own, const Setup& setup, int worker, Post& post, Stream& stream) {
  const auto receive_from = [&](int sender) {
    Message message = post.inbox(worker).take(gradient_sum_from(sender));
    open(message.parcel, stream);
    return message;
  };
  const auto send_to = [&](int receiver) {
    own.parcel.ready = stream.record();
    post.send_between(worker, receiver, gradient_sum_from(worker), own);
  };

  const int stage = worker % setup.stages();
  const std::vector<int> here = setup.workers_here(stage);
  if (worker != here.front()) {
    send_to(here.front());
    return receive_from(here.front());
  }
  for (const int other : std::span(here).subspan(1)) {
    add_to(own, receive_from(other));
  }
  if (std::ssize(here) < setup.replicas) {
    own.parcel.ready = stream.record();
    post.send_to_all_reduce(worker, std::move(own));
    own = receive_from(worker);
  }
  std::ranges::for_each(std::span(here).subspan(1), send_to);
  return own;
}

}  // namespace

void reduce_gradients(const Setup& setup, int worker, std::deque<Chunk>& chunks, Post& post,
                      Stream& stream) {
  Tensors weights;
  Tensors gradients;
  Message own;
  for (Chunk& chunk : chunks) {
    own.skip_batch = own.skip_batch || chunk.skips_batch();
    for (const int index : chunk.trainable()) {
      weights.push_back(chunk.state().data()[index]);
    }
    std::ranges::move(chunk.learner().take_gradients(chunk.trainable()),
                      std::back_inserter(gradients));
  }
  const Flats flats(weights);
  own.parcel.tensors = flats.allocate();
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    const at::Tensor gradient = std::move(gradients[i]);
    const at::Tensor place = flats.place_of(i, own.parcel.tensors);
    gradient.defined() ? place.copy_(gradient) : place.zero_();
    own.has_gradient.push_back(gradient.defined());
  }

  const Message sum = sum_over_replicas(std::move(own), setup, worker, post, stream);
  std::size_t next = 0;
  for (Chunk& chunk : chunks) {
    const std::vector<int> indices = chunk.trainable();
    Tensors sums;
    for (const std::size_t end = next + indices.size(); next < end; ++next) {
      sums.push_back(sum.has_gradient[next] ? flats.place_of(next, sum.parcel.tensors)
                                            : at::Tensor());
    }
    // It copies them, as it does any gradient whose memory has another owner.
    chunk.learner().add(indices, std::move(sums));
    if (sum.skip_batch) {
      chunk.skip_batch();
    }
  }
}

}  // namespace millrace
