#pragma once

#include <ATen/core/ivalue.h>

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "runtime/model/graph/format.h"
#include "runtime/model/graph/operators.h"
#include "runtime/util/tensors.h"

namespace millrace::graph {

/// Throws InvalidArgument for a name that PyTorch does not give to a plain dtype.
at::ScalarType dtype_named(const std::string& name);

/// A tensor that a program reads by its key. Any thread may call it.
class StoredTensor {
 public:
  /// A pipeline moves a layer's parameters and buffers itself, but knows nothing of a constant.
  StoredTensor(at::Tensor tensor, bool is_constant)
      : tensor_(std::move(tensor)), is_constant_(is_constant) {}

  at::Tensor on(at::Device device);

 private:
  at::Tensor tensor_;
  bool is_constant_;
  std::mutex mutex_;
  std::int64_t version_ = 0;
  std::unordered_map<at::Device, at::Tensor> copies_;
};

using StoredTensors = std::map<std::string, std::shared_ptr<StoredTensor>>;

/// Runs a list of operators through the dispatcher, and so under autograd and autocast. Several
/// threads may run it at once.
class Program {
 public:
  /// Checks all that can be checked without running. Throws InvalidArgument.
  Program(const ProgramSpec& spec, const StoredTensors& tensors, bool is_trusted);

  /// New tensors are made on the first input's device.
  [[nodiscard]] Tensors run(const Tensors& inputs) const;

  /// See `Layer::is_static`.
  [[nodiscard]] bool is_static() const {
    return std::ranges::none_of(nodes_, [](const Node& node) { return node.op.reads_values; });
  }

 private:
  using Values = std::vector<c10::IValue>;

  struct Argument {
    /// As the operator takes it, without `Optional`.
    c10::TypePtr type{};
    c10::IValue constant{};
    /// The number of the value that takes the constant's place, or -1.
    int value = -1;
    /// Those of a list that is not constant.
    std::vector<Argument> items{};
  };

  struct Node {
    Operator op;
    std::vector<Argument> arguments{};
    int results = 0;
    bool no_grad = false;
    /// Undefined turns it off.
    std::optional<at::ScalarType> autocast{};
    /// The values that no later node needs.
    std::vector<int> released{};
  };

  /// `last_use` has an entry for each value so far, and learns of the node's arguments.
  Node parse_node(const NodeSpec& spec, bool is_trusted, std::vector<int>& last_use) const;
  /// `real_type` tells a dtype or a memory format from the integer that the operator takes.
  Argument parse_argument(const Json& json, const c10::TypePtr& type, const c10::TypePtr& real_type,
                          std::vector<int>& last_use) const;
  static c10::IValue evaluate(const Argument& argument, const Values& values, at::Device device);
  static c10::IValue list_of(const Argument& argument, const Values& values, at::Device device);
  static void call(const Node& node, Values& values, at::Device device);

  std::size_t inputs_;
  std::vector<std::shared_ptr<StoredTensor>> tensors_;
  std::vector<Node> nodes_;
  std::vector<int> outputs_;
};

}  // namespace millrace::graph
