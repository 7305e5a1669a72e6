#pragma once

#include <c10/util/FunctionRef.h>

#include <memory>

#include "runtime/compile/executable.h"
#include "runtime/compile/workspace.h"
#include "runtime/model/random.h"

namespace millrace::compile {

/// One micro-batch's way through an Executable. It holds an arena of the workspace while it lives.
class Execution {
 public:
  Execution(std::shared_ptr<const Executable> executable, Workspace& workspace);
  ~Execution();
  Execution(const Execution&) = delete;
  Execution& operator=(const Execution&) = delete;

  /// The parameters' memory must stay as it is until the last pass has run.
  Tensors forward(const Tensors& inputs, c10::function_ref<const at::Tensor&(int)> parameter,
                  const Tensors& state, const RngKey& key);

  /// The whole backward pass, or the first half of a split one. `seeds` go by the forward pass's
  /// results, and any may be undefined or missing.
  Tensors backward(const Tensors& seeds, const Tensors& state, GradientSums& sums);

  /// The second half, if there is one.
  void finish_backward(const Tensors& state, GradientSums& sums);

  /// After an exception: the number in the model of the layer that has failed, or -1.
  [[nodiscard]] int failed_layer() const { return layer_; }

 private:
  Tensors run(const Executable::Pass& pass, const Tensors& state, RngKey key = {});
  void clear(const Executable::Instruction& instruction);
  [[nodiscard]] at::Tensor tensor_at(const View& view) const;
  void require_unchanged();

  std::shared_ptr<const Executable> executable_;
  Workspace& workspace_;
  std::unique_ptr<Workspace::Slot> slot_;
  Frame& frame_;
  /// Autograd's count of in-place changes, for each exposed buffer.
  c10::SmallVector<std::int64_t, 4> changes_;
  Executable::Seeds given_seeds_ = 0;
  int layer_ = -1;
};

}  // namespace millrace::compile
