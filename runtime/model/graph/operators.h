#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>

#include <functional>
#include <string>

namespace millrace::graph {

/// What a node calls: an operator of libtorch's dispatcher, or one of a few on plain numbers.
struct Operator {
  const c10::FunctionSchema* schema = nullptr;
  /// Replaces the arguments on the stack with the results.
  std::function<void(torch::jit::Stack&)> call;
  /// Whether it reads a tensor's values and passes them to other operators as plain numbers.
  bool reads_values = false;
};

/// Throws InvalidArgument for an unknown name. Unless `is_trusted`, it also refuses any operator
/// that does more than compute with dense tensors.
Operator find_operator(const std::string& name, bool is_trusted);

}  // namespace millrace::graph
