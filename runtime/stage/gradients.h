#pragma once

#include <span>

#include "runtime/model/autograd.h"

namespace millrace {

/// Of those that are defined, as a float64 scalar on `memory`.
at::Tensor squared_norm(const Tensors& gradients, at::Device memory);
/// What `clip_grad_norm_` multiplies a gradient of that norm by.
at::Tensor clip_factor(double max_norm, const at::Tensor& squared_norm);

/// The sum of a chunk's gradients since its last update, by parameter; undefined where there has
/// been none.
class Gradients {
 public:
  explicit Gradients(std::size_t parameters)
      : sums_(parameters), homes_(parameters), opened_(parameters) {}

  /// `gradients[i]`, if defined, belongs to `weights[indices[i]]`. One that is the sum itself has
  /// been added already.
  void add(std::span<const int> indices, Tensors gradients, const Tensors& weights);
  /// The sum, for the caller to add to. If there was none, the caller must overwrite its numbers.
  const at::Tensor& open(int index, const at::Tensor& weight);
  /// From now on each of these weights' sums is in the same memory every time, which this gives.
  /// Without any, that ends.
  const Tensors& settle(std::span<const int> indices, const Tensors& weights);
  [[nodiscard]] const Tensors& sums() const { return sums_; }
  /// Takes those sums out.
  Tensors remove(std::span<const int> indices);
  Tensors remove_all();

  /// As `clip_grad_norm_`, given the squared norm of the whole model's gradient.
  void clip(double max_norm, const at::Tensor& total_squared_norm);

 private:
  Tensors sums_;
  Tensors homes_;
  /// The memory that `open` has made, which serves again after an update.
  Tensors opened_;
};

}  // namespace millrace
