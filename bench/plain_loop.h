#pragma once

#include <vector>

#include "experiments/programs/timing/workload.h"

namespace millrace::bench {

/// Training as one would write it with libtorch alone, at its best: on one thread, with the given
/// layout and fused Adam. It takes the workload's model over.
class PlainLoop {
 public:
  PlainLoop(const experiments::Workload& workload, bool channels_last);

  /// Samples a second, over about that long.
  double rate(double seconds);

 private:
  void step();

  const experiments::Workload& workload_;
  at::Tensor input_;
  std::vector<at::Tensor> weights_;
  std::vector<at::Tensor> means_;
  std::vector<at::Tensor> squares_;
  at::Tensor count_;
};

}  // namespace millrace::bench
