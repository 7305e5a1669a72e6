#pragma once

// Questions about scripted modules and their graphs.

#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/ir/ir.h>

#include <algorithm>
#include <string>
#include <vector>

namespace millrace::script {

namespace jit = torch::jit;

/// The module's class as Python names it, such as "torch.nn.modules.linear.Linear".
inline std::string python_class(const jit::Module& module) {
  const c10::QualifiedName name = module.type()->name().value_or(c10::QualifiedName());
  std::string result;
  for (const std::string& atom : name.atoms()) {
    if (atom != "__torch__" && !atom.starts_with("___torch_mangle_")) {
      result += (result.empty() ? "" : ".") + atom;
    }
  }
  return result;
}

/// False for a subclass, which may have a `forward` of its own.
inline bool is_sequential(const jit::Module& module) {
  return python_class(module) == "torch.nn.modules.container.Sequential";
}

/// As by `mul_` or `append`.
inline bool is_changed_in_place(const jit::Value& value) {
  return std::ranges::any_of(value.uses(), [](const jit::Use& use) {
    const c10::FunctionSchema* schema = use.user->maybeSchema();
    const c10::AliasInfo* alias = schema != nullptr && use.offset < schema->arguments().size()
                                      ? schema->arguments()[use.offset].alias_info()
                                      : nullptr;
    return alias != nullptr && alias->isWrite();
  });
}

/// Every node, those in branches and loops included.
inline std::vector<jit::Node*> all_nodes(jit::Graph& graph) {
  std::vector<jit::Node*> nodes;
  std::vector<jit::Block*> pending{graph.block()};
  while (!pending.empty()) {
    jit::Block* block = pending.back();
    pending.pop_back();
    for (jit::Node* node : block->nodes()) {
      nodes.push_back(node);
      pending.insert(pending.end(), node->blocks().begin(), node->blocks().end());
    }
  }
  return nodes;
}

}  // namespace millrace::script
