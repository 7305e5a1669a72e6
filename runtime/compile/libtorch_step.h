#pragma once

#include <optional>

#include "runtime/compile/frame.h"

namespace millrace::compile {

/// The overload that writes the call's result to memory that it is given, if there is one that can
/// be trusted to keep that memory's layout.
std::optional<c10::OperatorHandle> out_variant_of(const LibtorchCall& call);

/// Without an out variant, the step has the frame hold the tensors that the call gives.
Step libtorch_step(const Node& node, const LibtorchCall& call);

/// A tensor whose memory is wherever a frame has the view.
class TensorAtView {
 public:
  explicit TensorAtView(const View& view);

  const at::Tensor& in(const Frame& frame) const;
  [[nodiscard]] const at::Tensor& tensor() const { return tensor_; }

 private:
  Address address_;
  at::Tensor tensor_;
};

}  // namespace millrace::compile
