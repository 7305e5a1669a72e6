#include "experiments/training/losses.h"

#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/mse_loss.h>

#include <algorithm>

namespace millrace::experiments {

Loss make_loss(LossKind kind, std::int64_t classes) {
  if (kind == LossKind::cross_entropy || kind == LossKind::squared_error) {
    return kind == LossKind::cross_entropy ? cross_entropy : mean_squared_error;
  }
  return [=](const Value& outputs, const at::Tensor& labels) {
    const at::Tensor& output = outputs.tensors().front();
    if (kind == LossKind::whichever_fits && output.dim() == 2 && output.size(1) > 1) {
      return at::cross_entropy_loss(output, labels.remainder(output.size(1)));
    }
    std::vector<std::int64_t> column(std::max<std::int64_t>(output.dim(), 1), 1);
    column.front() = -1;
    const at::Tensor wanted = labels.to(output.scalar_type()).add(0.5).div(classes);
    return at::mse_loss(output, wanted.view(column).expand_as(output));
  };
}

}  // namespace millrace::experiments
