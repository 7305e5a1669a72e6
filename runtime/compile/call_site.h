#pragma once

#include <algorithm>

#include "runtime/compile/graph.h"

namespace millrace::compile {

/// Reads a LibtorchCall's node by the positions in its operator's schema.
class CallSite {
 public:
  explicit CallSite(const Node& node)
      : node_(node), call_(std::get<LibtorchCall>(node.operation)) {}

  [[nodiscard]] const Node& node() const { return node_; }

  /// Undefined for None, and for a number.
  [[nodiscard]] View tensor(int argument) const {
    return find(call_.input_slots, node_.inputs, argument);
  }
  /// Undefined if the call did not give it.
  [[nodiscard]] View result(int index) const {
    return find(call_.result_slots, std::span(node_.outputs).last(call_.result_slots.size()),
                index);
  }
  /// The one tensor that it gives, or changes in place.
  [[nodiscard]] const View& output() const { return node_.outputs.front(); }

  [[nodiscard]] const c10::IValue& operator[](int argument) const {
    return call_.arguments[argument];
  }
  [[nodiscard]] at::DimVector integers(int argument) const {
    return (*this)[argument].isNone() ? at::DimVector() : (*this)[argument].toDimVector();
  }
  /// Of a Scalar, or of a number that is passed as a tensor.
  [[nodiscard]] double number(int argument) const {
    const c10::IValue& value = (*this)[argument];
    return (value.isTensor() ? value.toTensor().item() : value.toScalar()).toDouble();
  }

 private:
  static View find(std::span<const LibtorchCall::Slot> slots, std::span<const View> views,
                   int index) {
    const auto found = std::ranges::find(slots, index, &LibtorchCall::Slot::index);
    return found == slots.end() ? View() : views[found - slots.begin()];
  }

  const Node& node_;
  const LibtorchCall& call_;
};

}  // namespace millrace::compile
