#pragma once

#include <ATen/core/Tensor.h>

#include "runtime/kernels/range.h"

namespace millrace::compile {

using kernels::Index;

/// A tensor, as a place in a buffer. One without a buffer stands for an undefined tensor.
struct View {
  int buffer = -1;
  /// In bytes.
  Index offset = 0;
  at::DimVector sizes{};
  at::DimVector strides{};
  at::ScalarType dtype = at::kFloat;

  static View of(const at::Tensor& tensor, int buffer = -1, Index offset = 0);

  explicit operator bool() const { return buffer >= 0; }

  [[nodiscard]] Index dim() const { return std::ssize(sizes); }
  [[nodiscard]] Index numel() const;
  /// The bytes from its first element to the end of its last.
  [[nodiscard]] Index extent() const;

  // None of these heeds the stride of a dimension of size 1.
  /// Whether its elements fill their extent, in whatever order.
  [[nodiscard]] bool is_dense() const;
  [[nodiscard]] bool is_contiguous() const { return has_layout_of(contiguous()); }
  /// For any number of dimensions from two on, of which the second has the channels.
  [[nodiscard]] bool is_channels_last() const {
    return dim() > 1 && has_layout_of(channels_last());
  }
  /// Whether both have the same sizes, strides and dtype.
  [[nodiscard]] bool has_layout_of(const View& other) const;

  // The same with other strides.
  [[nodiscard]] View contiguous() const;
  [[nodiscard]] View channels_last() const;
  [[nodiscard]] View broadcast_to(const at::DimVector& wanted) const;

  /// A tensor on `storage`, in which the view starts at byte `start`.
  [[nodiscard]] at::Tensor tensor_on(c10::Storage storage, Index start) const;
};

/// Whether this is a tensor whose numbers lie in the CPU's memory as its strides say.
bool is_plain(const at::Tensor& tensor);

}  // namespace millrace::compile
