#include "bench/plain_loop.h"

#include <ATen/Parallel.h>
#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/GradMode.h>

#include <chrono>

#include "runtime/util/tensors.h"

namespace millrace::bench {

PlainLoop::PlainLoop(const experiments::Workload& workload, bool channels_last)
    : workload_(workload),
      input_(placed(workload.sample().input.tensor(), at::kCPU, channels_last, /*copy=*/true)),
      count_(at::zeros({})) {
  for (const Layer& layer : workload.model().layers) {
    for (const auto& [name, weight] : layer.parameters) {
      weight.set_data(placed(weight, at::kCPU, channels_last, /*copy=*/true));
      weights_.push_back(weight);
      means_.push_back(at::zeros_like(weight));
      squares_.push_back(at::zeros_like(weight));
    }
  }
}

void PlainLoop::step() {
  Value value = input_;
  for (const Layer& layer : workload_.model().layers) {
    value = layer.forward(value);
  }
  at::cross_entropy_loss(value.tensor(), workload_.fresh_target().tensor()).backward();

  const c10::NoGradGuard no_grad;
  std::vector<at::Tensor> gradients;
  gradients.reserve(weights_.size());
  for (const at::Tensor& weight : weights_) {
    gradients.push_back(std::move(weight.mutable_grad()));
  }
  const Adam adam;
  at::_fused_adam_(weights_, gradients, means_, squares_, {},
                   std::vector(weights_.size(), count_.add_(1)), adam.lr, adam.beta1, adam.beta2, 0,
                   adam.eps, /*amsgrad=*/false, /*maximize=*/false);
}

double PlainLoop::rate(double seconds) {
  using Clock = std::chrono::steady_clock;
  const int threads = at::get_num_threads();
  at::set_num_threads(1);
  step();
  const Clock::time_point start = Clock::now();
  std::chrono::duration<double> elapsed{};
  std::int64_t samples = 0;
  for (; elapsed.count() < seconds; elapsed = Clock::now() - start) {
    step();
    samples += input_.size(0);
  }
  at::set_num_threads(threads);
  return static_cast<double>(samples) / elapsed.count();
}

}  // namespace millrace::bench
