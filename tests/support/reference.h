#pragma once

#include <millrace/options.h>

#include <memory>
#include <vector>

#include "tests/support/net.h"

namespace torch::optim {
class Optimizer;
}

namespace millrace::test {

/// What each schedule must compute, written out as plain loops on one thread with libtorch's own
/// optimizers. It shares no code with the runtime.
class Reference {
 public:
  /// Trains `net` in place. Exact schedules ignore `balance`.
  Reference(Net net, const std::vector<int>& balance, Options options);

  /// One stream of batches, up to and including a drain. Returns their losses.
  std::vector<double> train(const std::vector<Batch>& stream);

 private:
  std::vector<double> accumulate(const std::vector<Batch>& stream);
  std::vector<double> delayed(const std::vector<Batch>& stream, const OnlineRule& rule);
  std::vector<double> partime(const std::vector<Batch>& stream);
  [[nodiscard]] int microbatches_under_online(std::int64_t rows) const;
  /// Adds to the gradients, and gives the loss times `share`. `set_weights` comes before each pass
  /// of a stage.
  double differentiate_by_stage(const Value& input, const Value& target, double share,
                                const std::function<void(int stage)>& set_weights) const;
  /// Applies and clears the gradients, at the rate of the next batch.
  void step();
  /// What the latest step would have made of a weight with another gradient.
  [[nodiscard]] Tensor latest_update_with(std::size_t index, const Tensor& gradient) const;

  struct Update {
    double lr = 0;
    /// As they were before it.
    Tensors weights{};
    Tensors gradients{};
  };

  Net net_;
  /// Each stage's first layer, and then the number of layers.
  std::vector<int> starts_{0};
  Options options_;
  std::shared_ptr<torch::optim::Optimizer> optimizer_;
  double lr_ = 0;
  std::vector<Update> updates_;
};

}  // namespace millrace::test
