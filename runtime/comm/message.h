#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "runtime/comm/route.h"
#include "runtime/schedule/action.h"
#include "runtime/util/tensors.h"

namespace millrace {

/// Why a batch's update is left out. Where both reasons hold, the later one counts.
enum class Skip : std::uint8_t { no, bad_gradient, bad_loss };

/// What one stage sends another under a MessageId. Its tensors are outside autograd. A gradient
/// without any tensors means that there is no gradient.
struct Message {
  Payload payload{};
  /// Only for an activation or a target.
  Packing packing{};
  /// Only for a gradient.
  Skip skip = Skip::no;
  /// See TraceEntry.
  std::uint64_t arrow = 0;
  /// Only for a sum over replicas: whether each weight has a gradient.
  std::vector<bool> has_gradient{};

  static Message of(const Packed& packed) { return {{detached(packed.tensors)}, packed.packing}; }
  [[nodiscard]] Packed packed() const { return {packing, payload.tensors}; }

  /// Merges the `skip` and `has_gradient` of another replica's gradients into this one's.
  void merge_flags(const Message& other) {
    skip = std::max(skip, other.skip);
    has_gradient.resize(other.has_gradient.size());
    for (std::size_t i = 0; i < has_gradient.size(); ++i) {
      has_gradient[i] = has_gradient[i] || other.has_gradient[i];
    }
  }

  friend auto fields_of(Message& self) {
    auto& [form, places, requires_grad, overlapping] = self.packing;
    return std::tie(self.payload.tensors, form, places, requires_grad, overlapping, self.skip,
                    self.arrow);
  }
};

using Messages = std::vector<Message>;

}  // namespace millrace
