#pragma once

// Makes a loaded model ready to switch between training and evaluation, as far as its file allows.

#include <fmt/format.h>
#include <torch/csrc/jit/ir/constants.h>

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "runtime/model/torchscript/archive.h"
#include "runtime/model/torchscript/introspection.h"

namespace millrace::script {

/// Null if the node's operator has no such argument.
inline jit::Value* argument(const jit::Node& node, const std::string& name) {
  const bool present = node.maybeSchema() != nullptr && node.hasNamedInput(name);
  return present ? node.namedInput(name) : nullptr;
}

template <class T>
std::optional<T> constant_argument(const jit::Node& node, const std::string& name) {
  const jit::Value* value = argument(node, name);
  return value == nullptr ? std::nullopt : jit::constant_as<T>(value);
}

/// The names under which operators take a module's mode.
inline constexpr std::array kModeFlags{"train", "training", "use_input_stats"};

/// Stochastic depth, say, whose `if self.training` a trace has left out.
inline bool always_draws(const jit::Node& node) {
  const std::string_view op = node.kind().toUnqualString();
  const bool in_branch = node.owningBlock() != node.owningGraph()->block();
  return !in_branch && node.kind().is_aten() &&
         (op.starts_with("rand") || op.starts_with("bernoulli") || op.starts_with("normal") ||
          op == "uniform_");
}

/// Tracing records `self.training` as a constant. Returns it where it changes what `node` does.
inline std::optional<bool> fixed_mode(const jit::Node& node) {
  const jit::Value* running_mean = argument(node, "running_mean");
  if ((running_mean != nullptr && running_mean->mustBeNone()) ||
      constant_argument<double>(node, "p") == 0.0 ||
      constant_argument<double>(node, "dropout") == 0.0) {
    return std::nullopt;
  }
  if (constant_argument<double>(node, "dropout_p") > 0.0 || always_draws(node)) {
    return true;
  }
  for (const char* flag : kModeFlags) {
    if (const std::optional<bool> mode = constant_argument<bool>(node, flag)) {
      return mode;
    }
  }
  return std::nullopt;
}

/// Whether we know that the module's constant mode stood for `self.training`. A user's module may
/// mean it, as Monte Carlo dropout does.
inline bool is_stock_dropout_or_norm(const jit::Module& module) {
  const std::string name = python_class(module);
  return name.starts_with("torch.nn.modules.dropout.") ||
         name.starts_with("torch.nn.modules.batchnorm.") ||
         name.starts_with("torch.nn.modules.instancenorm.");
}

/// Puts `self.training` back into such a module's graph, which was traced in training mode.
inline void restore_mode_switch(jit::Graph& graph) {
  const jit::WithInsertPoint at_start(graph.nodes().front());
  jit::Value* training = graph.insertGetAttr(graph.inputs().front(), "training");
  for (jit::Node* node : all_nodes(graph)) {
    if (node->kind() == c10::aten::add_) {  // num_batches_tracked += 1
      node->replaceInput(2, graph.insert(c10::aten::Int, {training}));
    }
    for (const char* flag : kModeFlags) {
      if (argument(*node, flag) != nullptr) {
        node->replaceInput(*node->schema().argumentIndexWithName(flag), training);
      }
    }
  }
}

inline std::optional<bool> fixed_mode(jit::Graph& graph) {
  for (const jit::Node* node : all_nodes(graph)) {
    if (const std::optional<bool> mode = fixed_mode(*node)) {
      return mode;
    }
  }
  return std::nullopt;
}

/// A module that the file has fixed in one mode, and that must not run in the other.
struct FixedMode {
  std::string module;
  bool training;
};

/// A scripted Sequential has its class's other methods too.
inline bool is_traced(const jit::Module& sequential) { return !sequential.find_method("__len__"); }

/// A trace in evaluation mode leaves no sign of stochastic depth, say, or of attention's dropout.
inline bool may_hide_training_code(const jit::Module& module) {
  const std::string name = python_class(module);
  return !name.starts_with("torch.nn.modules.") || name.ends_with(".MultiheadAttention") ||
         name.starts_with("torch.nn.modules.transformer.");
}

/// Changes the model's flags and graphs, so call it before anything is compiled.
inline std::vector<FixedMode> prepare_modes(jit::Module& model) {
  // eval() on the whole model is a habit from exporting; on a part of it, it is a decision.
  const bool traced_in_evaluation = is_traced(model) && !model.is_training();
  if (!model.is_training()) {
    model.train();
  }

  std::vector<FixedMode> fixed;
  for (const auto& [name, module] : model.named_modules()) {
    // In a script, a constant mode is what its author wrote.
    const bool is_stock = is_stock_dropout_or_norm(module);
    if (!is_stock && !is_traced(model)) {
      continue;
    }
    if (traced_in_evaluation && may_hide_training_code(module)) {
      fixed.push_back({name, false});
    }
    for (const jit::Method& method : module.get_methods()) {
      const std::optional<bool> mode = fixed_mode(*method.graph());
      if (mode == true && is_stock) {
        restore_mode_switch(*method.graph());
      } else if (mode == true || (mode == false && module.is_training())) {
        fixed.push_back({name, *mode});
      }
    }
  }
  return fixed;
}

/// Throws Error if the module is about to run in the mode that it lacks.
inline void require_mode(const FixedMode& fixed, bool training) {
  if (fixed.training == training) {
    return;
  }
  throw Error(
      training
          ? fmt::format("'{}' was traced in evaluation mode, so dropout would stay off and batch "
                        "norm keep its saved statistics; save the model with {}",
                        fixed.module, kHowToSave)
          : fmt::format("'{}' was traced in training mode, so its dropout, norm or noise would act "
                        "in evaluation too; save the model with {}",
                        fixed.module, kHowToSave));
}

}  // namespace millrace::script
