#include "runtime/stage/graphed_pass.h"

#include <ATen/ops/ones_like.h>

#include <algorithm>

namespace millrace {
namespace {

void overwrite(const Tensors& fixed, const Tensors& fresh) {
  for (std::size_t i = 0; i < fixed.size(); ++i) {
    if (fixed[i].defined()) {
      // Behind autograd's back: the tape has saved the memory, and is meant to see the change.
      fixed[i].variable_data().copy_(fresh[i]);
    }
  }
}

}  // namespace

bool is_like(const Packed& a, const Packed& b) {
  return a.packing == b.packing &&
         std::ranges::equal(a.tensors, b.tensors, [](const at::Tensor& x, const at::Tensor& y) {
           return x.sizes() == y.sizes() && x.dtype() == y.dtype() && x.device() == y.device();
         });
}

Tensors unit_seeds(const Tensors& outputs) {
  Tensors seeds;
  for (const at::Tensor& output : outputs) {
    seeds.push_back(output.requires_grad() ? at::ones_like(output) : at::Tensor());
  }
  return seeds;
}

GraphedPass::GraphedPass(Stream& stream, const void* version, const Packed& input,
                         const Packed& target, GraphGenerators& generators, Forward forward,
                         bool trains)
    : version_(version),
      input_{input.packing, cloned(input.tensors)},
      target_{target.packing, cloned(target.tensors)} {
  generators.lend_to([&] {
    forward_ = stream.capture(
        [&] { tape_ = std::make_unique<Tape>(forward(input_, unpack(target_), outcome_)); },
        generators.all());
  });
  if (trains) {
    capture_backward(stream);
  }
}

void GraphedPass::capture_backward(Stream& stream) {
  seeds_ = unit_seeds(tape_->outputs());
  const auto collect = [&](std::span<const int> parameters, Tensors gradients) {
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      if (gradients[i].defined()) {
        parameters_.push_back(parameters[i]);
        weight_gradients_.push_back(std::move(gradients[i]));
      }
    }
  };
  backward_ = stream.capture(
      [&] { input_gradients_ = tape_->backward(seeds_, collect, /*keep=*/true); }, {});
}

Outcome GraphedPass::forward(const Packed& input, const Packed& target, bool wants_output) {
  overwrite(input_.tensors, input.tensors);
  overwrite(target_.tensors, target.tensors);
  forward_->replay();
  const Packed copy =
      wants_output ? Packed{outcome_.packed.packing, cloned(outcome_.packed.tensors)} : Packed();
  const Tensors numbers = cloned({outcome_.loss, outcome_.metric});
  return {copy, unpack(copy), numbers[0], numbers[1]};
}

bool GraphedPass::starts_from(const Tensors& seeds) const {
  return std::ranges::equal(seeds, seeds_, {}, &at::Tensor::defined, &at::Tensor::defined);
}

Tensors GraphedPass::backward(const Tensors& seeds, Tape::Collect collect) {
  overwrite(seeds_, seeds);
  backward_->replay();
  collect(parameters_, weight_gradients_);
  return cloned(input_gradients_);
}

}  // namespace millrace
