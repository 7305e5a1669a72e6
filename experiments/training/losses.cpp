#include "experiments/training/losses.h"

#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/mse_loss.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>

#include "experiments/datasets/dataset.h"

namespace millrace::experiments {
namespace {

Loss smoothed_cross_entropy(const LossSpec& spec) {
  const auto loss = [spec](const at::Tensor& logits, const at::Tensor& target) {
    const at::Tensor mean = at::cross_entropy_loss(logits, target, {}, at::Reduction::Mean,
                                                   kNoLabel, spec.label_smoothing);
    return spec.has_ignored_labels ? at::where(target.ne(kNoLabel).any(), mean, 0) : mean;
  };
  return {loss, cross_entropy.weight()};
}

/// A whole number is the value to predict if there is one output, and otherwise a class.
at::Tensor squared_error(const at::Tensor& output, const at::Tensor& target) {
  if (target.is_floating_point() || output.dim() != target.dim() + 1) {
    return mean_squared_error(output, target.to(target.is_floating_point() ? target.scalar_type()
                                                                           : output.scalar_type()));
  }
  const at::Tensor column = target.unsqueeze(1);
  return mean_squared_error(output, output.size(1) == 1
                                        ? column.to(output.scalar_type())
                                        : at::zeros_like(output).scatter_(1, column, 1));
}

Loss loss_for_timing(LossKind kind, std::int64_t classes) {
  const auto loss = [=](const Value& outputs, const at::Tensor& labels) {
    const at::Tensor& output = outputs.tensors().front();
    if (kind == LossKind::whichever_fits && output.dim() == 2 && output.size(1) > 1) {
      return at::cross_entropy_loss(output, labels.remainder(output.size(1)));
    }
    std::vector<std::int64_t> column(std::max<std::int64_t>(output.dim(), 1), 1);
    column.front() = -1;
    const at::Tensor wanted = labels.to(output.scalar_type()).add(0.5).div(classes);
    return at::mse_loss(output, wanted.view(column).expand_as(output));
  };
  return {loss, count_rows};
}

}  // namespace

Loss make_loss(const LossSpec& spec, std::int64_t classes) {
  switch (spec.kind) {
    case LossKind::cross_entropy:
      return smoothed_cross_entropy(spec);
    case LossKind::squared_error:
      return {squared_error, count_rows};
    default:
      return loss_for_timing(spec.kind, classes);
  }
}

Metric make_metric(const LossSpec& spec) {
  return [kind = spec.kind](const Value& output, const Value& target) {
    if (kind == LossKind::cross_entropy) {
      const at::Tensor& labels = target.tensor();
      return count_correct(output, labels.is_floating_point() ? labels.argmax(1) : labels);
    }
    const at::Tensor& scores = output.tensor();
    const bool has_classes = scores.dim() == target.tensor().dim() + 1 && scores.size(1) > 1;
    return has_classes ? count_correct(output, target) : at::Tensor();
  };
}

std::string name_of(LossKind kind) {
  return kind == LossKind::cross_entropy ? "cross-entropy" : "mse";
}

}  // namespace millrace::experiments
