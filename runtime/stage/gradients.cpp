#include "runtime/stage/gradients.h"

#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <utility>

#include "runtime/stage/updater.h"

namespace millrace {
namespace {

/// As the replicas' sums are. `conform` would copy them too, but with a kernel each.
bool is_part_of_more(const at::Tensor& gradient) {
  return gradient.has_storage() && gradient.storage().nbytes() > gradient.nbytes();
}

Tensors defined(const Tensors& gradients) {
  Tensors result;
  std::ranges::copy_if(gradients, std::back_inserter(result), &at::Tensor::defined);
  return result;
}

}  // namespace

at::Tensor squared_norm(const Tensors& gradients, at::Device memory) {
  const Tensors given = defined(gradients);
  if (given.empty()) {
    return at::zeros({}, at::TensorOptions(memory).dtype(at::kDouble));
  }
  return at::stack(at::_foreach_norm(given)).to(at::kDouble).square().sum();
}

at::Tensor clip_factor(double max_norm, const at::Tensor& squared_norm) {
  constexpr double kPyTorchEpsilon = 1e-6;
  return squared_norm.sqrt().add_(kPyTorchEpsilon).reciprocal_().mul_(max_norm).clamp_max_(1);
}

void Gradients::add(std::span<const int> indices, Tensors gradients, const Tensors& weights) {
  Tensors sums;
  Tensors addends;
  Tensors homes;
  Tensors firsts;
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    at::Tensor& sum = sums_[indices[i]];
    if (!gradients[i].defined() || gradients[i].is_same(sum)) {
      continue;
    }
    if (sum.defined()) {
      sums.push_back(sum);
      addends.push_back(std::move(gradients[i]));
    } else if (const at::Tensor& home = homes_[indices[i]]; home.defined()) {
      homes.push_back(sum = home);
      firsts.push_back(gradients[i].is_sparse() ? gradients[i].to_dense() : gradients[i]);
    } else if (is_part_of_more(gradients[i])) {
      homes.push_back(sum = at::empty_like(weights[indices[i]]));
      firsts.push_back(std::move(gradients[i]));
    } else {
      sum = conform(std::move(gradients[i]), weights[indices[i]]);
    }
  }
  if (!sums.empty()) {
    at::_foreach_add_(sums, addends);
  }
  if (!homes.empty()) {
    at::_foreach_copy_(homes, firsts);
  }
}

const at::Tensor& Gradients::open(int index, const at::Tensor& weight) {
  if (!sums_[index].defined()) {
    at::Tensor& memory = opened_[index];
    // A user's own optimizer may have kept the last sum.
    if (!memory.defined() || memory.use_count() > 1 || memory.storage().use_count() > 1) {
      memory = at::empty_like(weight);
    }
    sums_[index] = memory;
  }
  return sums_[index];
}

const Tensors& Gradients::settle(std::span<const int> indices, const Tensors& weights) {
  opened_.assign(opened_.size(), {});
  homes_.assign(homes_.size(), {});
  for (const int index : indices) {
    homes_[index] = at::zeros_like(weights[index]);
  }
  return homes_;
}

Tensors Gradients::remove(std::span<const int> indices) {
  Tensors removed;
  for (const int index : indices) {
    removed.push_back(std::exchange(sums_[index], {}));
    opened_[index].reset();
  }
  return removed;
}

Tensors Gradients::remove_all() { return std::exchange(sums_, Tensors(sums_.size())); }

void Gradients::clip(double max_norm, const at::Tensor& total_squared_norm) {
  const Tensors gradients = defined(sums_);
  if (gradients.empty()) {
    return;
  }
  at::ScalarType widest = gradients.front().scalar_type();
  for (const at::Tensor& gradient : gradients) {
    widest = at::promoteTypes(widest, gradient.scalar_type());
  }
  at::_foreach_mul_(gradients, clip_factor(max_norm, total_squared_norm).to(widest));
}

}  // namespace millrace
