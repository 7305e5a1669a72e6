#pragma once

#include <millrace/model.h>

#include <span>
#include <string>
#include <vector>

namespace millrace {

/// A parameter that has a source, whether or not it has come into being yet.
struct Deferred {
  /// The first of its names.
  std::string name;
  at::Tensor tensor;
  TensorSource source;

  /// Calls the source, and converts to the tensor's dtype. Throws InvalidArgument for another
  /// shape. Unless `may_be_absent`, it also does for an undefined tensor.
  [[nodiscard]] at::Tensor make(bool may_be_absent = false) const;
};

/// Each once. A tied one may have its source in any of its layers.
std::vector<Deferred> deferred_in(std::span<const Layer> layers);

/// Frees a tensor's memory, and leaves a placeholder in the same object.
void make_placeholder(const at::Tensor& tensor);

}  // namespace millrace
