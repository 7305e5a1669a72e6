#pragma once

// torch::nn modules that stand for scripted ones.

#include <millrace/error.h>

#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/nn/module.h>

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "runtime/model/torchscript/introspection.h"
#include "runtime/model/torchscript/modes.h"
#include "runtime/model/torchscript/steps.h"

namespace millrace::script {

/// Gives `target` the very tensors that `source` computes with, leaving out those that are None.
inline void register_tensors(const jit::Module& source, torch::nn::Module& target) {
  for (const auto& [name, tensor] : source.named_parameters(/*recurse=*/false)) {
    target.register_parameter(name, tensor, tensor.requires_grad());
  }
  for (const auto& [name, tensor] : source.named_buffers(/*recurse=*/false)) {
    target.register_buffer(name, tensor);
  }
}

/// Shows the tensors, submodules and mode of a scripted module. It holds a copy that shares only
/// the tensors, so that two stages can each switch the mode of a module that both use.
class Mirror : public torch::nn::Module {
 public:
  explicit Mirror(const jit::Module& original)
      : Module(python_class(original)), scripted_(original.copy()) {
    Module::train(original.is_training());
    register_tensors(original, *this);
    for (const auto& [name, child] : original.named_children()) {
      scripted_.setattr(
          name, register_module(name, std::make_shared<Mirror>(child))->scripted_._ivalue());
    }
  }

  void train(bool on = true) override {
    Module::train(on);
    scripted_.setattr("training", on);
  }

  [[nodiscard]] const jit::Module& scripted() const { return scripted_; }

 private:
  jit::Module scripted_;
};

/// A buffer to which the script assigns, as in `self.mean = 0.9 * self.mean + ...`. Those who hold
/// the registered tensor must see the new value.
class ReboundBuffer {
 public:
  ReboundBuffer(const jit::Module& owner, std::string name)
      : owner_(owner), name_(std::move(name)), registered_(owner.attr(name_).toTensor()) {}

  /// The script gets an alias, so a pending backward pass keeps the value that its forward saw.
  void before_forward() { owner_.setattr(name_, registered_.detach()); }

  void after_forward() {
    const c10::IValue value = owner_.attr(name_);
    if (value.isTensor() && !value.toTensor().is_set_to(registered_)) {
      registered_.set_data(value.toTensor().detach().clone());
    }
  }

 private:
  jit::Module owner_;
  std::string name_;
  at::Tensor registered_;
};

/// The interpreter puts dozens of lines of Python source before the cause.
inline std::string without_tracebacks(const std::string& message) {
  // The cause is in the last line that starts as "RuntimeError: " or "builtins.ValueError: " do.
  const std::size_t mark = message.rfind("Error: ");
  const std::size_t line = mark == std::string::npos ? mark : message.rfind('\n', mark);
  const std::string cause = line == std::string::npos ? message : message.substr(line + 1);
  return cause.substr(0, cause.find_last_not_of('\n') + 1);
}

/// Runs one step op by op, as eager PyTorch would. The default executor profiles the first calls
/// and then fuses, which changes the last bits, and has autocast rules of its own.
class Runner : public Mirror {
 public:
  Runner(const Step& step, std::vector<FixedMode> fixed_modes)
      : Mirror(step.callee), borrowed_(step.borrowed), fixed_modes_(std::move(fixed_modes)) {
    for (c10::IValue& value : borrowed_) {
      if (value.isModule()) {
        value = borrowed_modules_.emplace_back(value.toModule()).scripted()._ivalue();
      }
    }
    const std::shared_ptr<jit::Graph> graph = inlined(*step.graph);
    find_assignments(*graph);
    executor_ = jit::GraphExecutor(graph, "forward", jit::ExecutorExecutionMode::SIMPLE);
  }

  void train(bool on = true) override {
    Mirror::train(on);
    for (Mirror& module : borrowed_modules_) {
      module.train(on);
    }
  }

  /// The dotted names of what the script changes and reads, other than buffers.
  [[nodiscard]] const std::vector<std::string>& hidden_state() const { return hidden_state_; }

 protected:
  c10::IValue run(c10::IValue input) {
    for (const FixedMode& fixed : fixed_modes_) {
      require_mode(fixed, is_training());
    }
    // For calls that cannot be inlined, such as those through a module interface.
    const jit::GraphOptimizerEnabledGuard no_fusion(false);
    for (ReboundBuffer& buffer : rebound_) {
      buffer.before_forward();
    }
    jit::Stack stack{scripted()._ivalue(), std::move(input)};
    stack.insert(stack.end(), borrowed_.begin(), borrowed_.end());
    try {
      executor_.run(stack);
    } catch (const std::exception& error) {
      // TorchScript's interpreter passes on only the text of what an operator throws.
      const std::string message = without_tracebacks(error.what());
      if (message.find("out of memory") != std::string::npos) {
        throw DoesNotFit(message);
      }
      throw Error(message);
    }
    for (ReboundBuffer& buffer : rebound_) {
      buffer.after_forward();
    }
    return std::move(stack.front());
  }

 private:
  static std::shared_ptr<jit::Graph> inlined(jit::Graph& original) {
    // Inlining goes only one call deep with the optimizer off, and bakes casts in under autocast.
    const jit::GraphOptimizerEnabledGuard all_depths(true);
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    std::shared_ptr<jit::Graph> graph = original.copy();
    jit::Inline(*graph);
    return graph;
  }

  void find_assignments(jit::Graph& graph) {
    const std::vector<jit::Node*> nodes = all_nodes(graph);
    for (const jit::NameModule& owner : scripted().named_modules()) {
      const c10::ClassTypePtr type = owner.value.type();
      for (std::size_t slot = 0; slot < type->numAttributes(); ++slot) {
        const std::string& attribute = type->getAttributeName(slot);
        const auto is_accessed_by = [&](c10::Symbol kind, bool to_write = false) {
          return std::ranges::any_of(nodes, [&](const jit::Node* node) {
            return node->kind() == kind && node->input(0)->type() == type &&
                   node->s(c10::attr::name) == attribute &&
                   (!to_write || is_changed_in_place(*node->output()));
          });
        };
        const bool is_registered = type->is_buffer(slot) || type->is_parameter(slot);
        if (!is_accessed_by(c10::prim::SetAttr) &&
            (is_registered || !is_accessed_by(c10::prim::GetAttr, /*to_write=*/true))) {
          continue;
        }
        if (type->is_buffer(slot) && owner.value.attr(attribute).isTensor()) {
          rebound_.emplace_back(owner.value, attribute);
        } else if (is_accessed_by(c10::prim::GetAttr)) {
          hidden_state_.push_back(owner.name.empty() ? attribute : owner.name + "." + attribute);
        }
      }
    }
  }

  std::vector<c10::IValue> borrowed_;
  std::vector<FixedMode> fixed_modes_;
  /// Not registered: the layer already lists their tensors, under its own names for them.
  std::vector<Mirror> borrowed_modules_;
  jit::GraphExecutor executor_;
  std::vector<ReboundBuffer> rebound_;
  std::vector<std::string> hidden_state_;
};

template <class Output, class Input>
class Layer final : public Runner {
 public:
  using Runner::Runner;

  Output forward(Input input) { return run(std::move(input)).template to<Output>(); }
};

}  // namespace millrace::script
