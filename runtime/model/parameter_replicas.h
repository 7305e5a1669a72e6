#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <span>

namespace millrace {

/// A chunk's own copy of a parameter or a buffer.
struct ParameterReplica {
  at::Tensor original;
  at::Tensor replica;

  [[nodiscard]] const c10::TensorImpl* key() const { return original.unsafeGetTensorImpl(); }
};

/// While it lives, operations on this thread get each replica in place of its original.
///
/// A tied weight is one tensor object inside two modules, and an object has one device. This is
/// how a later stage, or a second replica in one process, computes with its own copy while the
/// modules stay as the user made them.
class ReplicaScope {
 public:
  /// `replicas` must be sorted by their keys.
  explicit ReplicaScope(std::span<const ParameterReplica> replicas);

 private:
  c10::impl::IncludeDispatchKeyGuard intercept_;
};

}  // namespace millrace
