#pragma once

#include <functional>
#include <vector>

#include "runtime/compile/graph.h"
#include "runtime/kernels/product.h"

namespace millrace::compile {

/// The sums of the parameters' gradients, to which a backward pass adds.
class GradientSums {
 public:
  struct Sum {
    /// Laid out as the parameter.
    const at::Tensor& tensor;
    /// If false, its memory is stale, and the caller must overwrite all of it.
    bool has_terms;
  };

  virtual ~GradientSums() = default;
  virtual Sum open(int parameter) = 0;
};

/// A View's place, without its layout.
struct Address {
  Address(const View& view)
      : buffer(view.buffer), offset(view.offset) {}  // NOLINT(google-explicit-constructor)

  int buffer;
  Index offset;
};

/// Where the buffers are for one micro-batch.
struct Frame {
  std::span<const Buffer> buffers;
  /// By buffer.
  std::vector<std::byte*> addresses;
  /// By buffer, the tensor whose memory it is, if it has one to itself.
  Tensors holders;
  GradientSums* sums = nullptr;

  /// Null for an undefined view.
  template <class Number = float>
  [[nodiscard]] Number* at(Address address) const {
    return address.buffer < 0
               ? nullptr
               : reinterpret_cast<Number*>(addresses[address.buffer] + address.offset);
  }

  /// For a kernel that can accumulate, and whose output may be the sum of a gradient.
  [[nodiscard]] kernels::Output output(Address address) const {
    if (address.buffer < 0 || buffers[address.buffer].role != Role::gradient) {
      return {at(address)};
    }
    const auto [tensor, has_terms] = sums->open(buffers[address.buffer].index);
    return {static_cast<float*>(tensor.mutable_data_ptr()), has_terms};
  }

  /// The tensor starts where the buffer does.
  void hold(int buffer, at::Tensor tensor) {
    addresses[buffer] = static_cast<std::byte*>(tensor.data_ptr());
    holders[buffer] = std::move(tensor);
  }
};

/// Carries out one node.
using Step = std::function<void(Frame&)>;

}  // namespace millrace::compile
