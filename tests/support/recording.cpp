#include "tests/support/recording.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <algorithm>
#include <cstring>
#include <map>

namespace millrace::test {
namespace {

// Below autograd, and idle outside functorch.
constexpr c10::DispatchKey kRecordingKey = c10::DispatchKey::FuncTorchDynamicLayerBackMode;

using Stack = torch::jit::Stack;
using Tensors = std::vector<at::Tensor>;

/// With new tensors for the same memory, which a later `set_data` does not move.
Stack frozen(Stack values) {
  for (c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) {
      value = value.toTensor().variable_data();
    } else if (value.isTensorList()) {
      Tensors list = value.toTensorVector();
      std::ranges::transform(list, list.begin(), &at::Tensor::variable_data);
      value = list;
    }
  }
  return values;
}

Tensors tensors_in(const Stack& values) {
  Tensors tensors;
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) {
      tensors.push_back(value.toTensor());
    } else if (value.isTensorList()) {
      std::ranges::copy(value.toTensorVector(), std::back_inserter(tensors));
    }
  }
  return tensors;
}

struct Recording final : Graph {
  struct Operation {
    c10::OperatorHandle op;
    Stack arguments;
    Tensors results;
  };

  void replay() override {
    for (const auto& [op, arguments, results] : operations) {
      Stack stack = frozen(arguments);
      op.callBoxed(&stack);
      const Tensors fresh = tensors_in(stack);
      for (std::size_t i = 0; i < results.size(); ++i) {
        if (!results[i].is_alias_of(fresh[i])) {
          results[i].copy_(fresh[i]);
        }
      }
    }
  }

  std::vector<at::Generator> generators;
  std::vector<Operation> operations;
  /// The bytes that were there before the first change in place.
  std::map<void*, std::string> originals;
};

thread_local Recording* recording = nullptr;

void record_operation(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  if (schema.name().starts_with("aten::rand")) {
    // Only the operations inside a factory have the generator.
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kRecordingKey),
                       stack);
    return;
  }
  const c10::impl::ExcludeDispatchKeyGuard only_the_outermost(kRecordingKey);
  const Stack arguments = frozen({stack->end() - std::ssize(schema.arguments()), stack->end()});
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].isGenerator() &&
        std::ranges::count(recording->generators, arguments[i].toGenerator()) == 0) {
      throw std::runtime_error("the generator is not registered with the graph");
    }
    const c10::Argument& declared = schema.arguments()[i];
    if ((declared.alias_info() != nullptr && declared.alias_info()->isWrite()) ||
        declared.name().starts_with("running_")) {
      for (const at::Tensor& tensor : tensors_in({arguments[i]})) {
        auto* const bytes = static_cast<char*>(tensor.storage().mutable_data());
        recording->originals.try_emplace(bytes, bytes, tensor.storage().nbytes());
      }
    }
  }
  op.callBoxed(stack);
  if (schema.name().find("empty") == std::string::npos) {
    recording->operations.push_back(
        {op, arguments,
         tensors_in(frozen({stack->end() - std::ssize(schema.returns()), stack->end()}))});
  }
}

}  // namespace

void enable_recording() {
  static const torch::Library registered = [] {
    torch::Library library(torch::Library::IMPL, "aten", kRecordingKey, __FILE__, __LINE__);
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
      if (op && name.getNamespace() == "aten" && !op->hasKernelForDispatchKey(kRecordingKey)) {
        library.impl(c10::toString(name).c_str(),
                     torch::CppFunction::makeFromBoxedFunction<&record_operation>());
      }
    }
    return library;
  }();
}

std::unique_ptr<Graph> record_graph(c10::function_ref<void()> work,
                                    std::span<const at::Generator> generators) {
  auto graph = std::make_unique<Recording>();
  graph->generators.assign(generators.begin(), generators.end());
  recording = graph.get();
  const auto undo = c10::make_scope_exit([] {
    for (const auto& [memory, bytes] : std::exchange(recording->originals, {})) {
      if (!bytes.empty()) {
        std::memcpy(memory, bytes.data(), bytes.size());
      }
    }
  });
  const c10::impl::IncludeDispatchKeyGuard recorded(kRecordingKey);
  work();
  return graph;
}

}  // namespace millrace::test
