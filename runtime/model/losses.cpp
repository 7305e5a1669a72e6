#include "runtime/model/losses.h"

#include <millrace/error.h>
#include <millrace/loss.h>

#include <ATen/ops/cat.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/mse_loss.h>
#include <ATen/ops/ones_like.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "runtime/model/run.h"

namespace millrace {
namespace {

Value joined_rows(const Value& first, const Value& second) {
  Tensors tensors;
  for (std::size_t i = 0; i < first.tensors().size(); ++i) {
    tensors.push_back(at::cat({first.tensors()[i], second.tensors().at(i)}));
  }
  return {first.form(), std::move(tensors)};
}

/// By output; undefined where there is none.
Tensors gradients_of_loss(const Loss& loss, const Scored& scored, const RngKey& key) {
  Tensors leaves;
  Tensors outputs;
  for (const at::Tensor& output : scored.output.tensors()) {
    const bool is_real = output.is_floating_point();
    leaves.push_back(is_real ? output.detach().set_requires_grad(true) : at::Tensor());
    // A copy, since the loss may work in place.
    outputs.push_back((is_real ? leaves.back() : output).clone());
  }
  const Value target(scored.target.form(), cloned(scored.target.tensors()));
  const at::Tensor value = run_loss(loss, {scored.output.form(), outputs}, target, key);
  return differentiate({value}, {at::ones_like(value)}, leaves);
}

bool differ_beyond_rounding(const at::Tensor& a, const at::Tensor& b) {
  const double tolerance = at::isReducedFloatingType(a.scalar_type()) ? 5e-2 : 1e-2;
  return a.to(at::kDouble).dist(b).item<double>() > tolerance * a.norm().item<double>();
}

bool is_no_mean_over_rows(const Loss& loss, const Scored& first, const Scored& second) try {
  const c10::AutoGradMode grad_mode(true);
  const Scored both{joined_rows(first.output, second.output),
                    joined_rows(first.target, second.target)};
  const Tensors whole = gradients_of_loss(loss, both, {.step = 0});
  const Tensors again = gradients_of_loss(loss, both, {.step = 1});
  const Tensors of_first = gradients_of_loss(loss, first, {});
  const Tensors of_second = gradients_of_loss(loss, second, {});
  const auto rows = static_cast<double>(both.output.tensors().front().size(0));
  const double share = static_cast<double>(first.output.tensors().front().size(0)) / rows;
  for (std::size_t i = 0; i < whole.size(); ++i) {
    if (whole[i].defined() && !differ_beyond_rounding(whole[i], again[i]) &&
        differ_beyond_rounding(whole[i],
                               at::cat({of_first[i].mul(share), of_second[i].mul(1 - share)}))) {
      return true;
    }
  }
  return false;
} catch (const std::exception&) {
  return false;
}

}  // namespace

void require_mean_over_rows(const Loss& loss, const Scored& first, const Scored& second) {
  if (is_no_mean_over_rows(loss, first, second)) {
    throw Error(
        "the loss is no mean over the rows, so its micro-batches would not add up to the batch; "
        "give it a Loss::Weight that says what its mean divides by, divide a sum by the rows, or "
        "set microbatches to 1");
  }
}

void require_no_parameters_in_loss(const at::Tensor& value, const Value& output,
                                   std::span<const Layer> layers, const Tensors& replicas) {
  Tensors known = leaves_of(pack(output).tensors);
  std::ranges::copy(replicas, std::back_inserter(known));
  for_each_tensor(layers, [&](const NamedTensor& own) { known.push_back(own.tensor); });
  for (const at::Tensor& leaf : leaves_of({value})) {
    if (std::ranges::none_of(known, [&](const at::Tensor& each) { return each.is_same(leaf); })) {
      throw Error(fmt::format(
          "the loss has a learnable tensor of shape [{}], which no optimizer would update; "
          "register it in the model's last layer, or call set_requires_grad(false) on it",
          fmt::join(leaf.sizes(), ", ")));
    }
  }
}

at::Tensor count_correct(const Value& output, const Value& target) {
  return target.tensor().is_floating_point() ? at::Tensor()
                                             : output.tensor().argmax(1).eq(target.tensor()).sum();
}

double count_rows(const Value& target) {
  return static_cast<double>(target.tensors().front().size(0));
}

namespace detail {

Loss make_cross_entropy() {
  constexpr std::int64_t kIgnored = -100;
  const auto counted_targets = [](const Value& value) {
    const at::Tensor& target = value.tensor();
    return target.is_floating_point() ? static_cast<double>(target.size(0))
                                      : target.ne(kIgnored).sum().item<double>();
  };
  const auto loss = [](const at::Tensor& logits, const at::Tensor& target) {
    return at::cross_entropy_loss(logits, target);
  };
  return {loss, counted_targets, /*is_static=*/true};
}

Loss make_mean_squared_error() {
  const auto loss = [](const at::Tensor& output, const at::Tensor& target) {
    // Broadcasting [N, 1] against [N] would give a loss, but not the one that was meant.
    if (output.sizes() != target.sizes()) {
      throw InvalidArgument(fmt::format("the output has the shape [{}], but the target [{}]",
                                        fmt::join(output.sizes(), ", "),
                                        fmt::join(target.sizes(), ", ")));
    }
    return at::mse_loss(output, target);
  };
  return {loss, count_rows, /*is_static=*/true};
}

}  // namespace detail
}  // namespace millrace
