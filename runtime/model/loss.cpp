#include <millrace/error.h>
#include <millrace/loss.h>

#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/mse_loss.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

namespace millrace {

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
  return {loss, counted_targets};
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
  return {loss, count_rows};
}

}  // namespace detail
}  // namespace millrace
