#include <millrace/error.h>
#include <millrace/sequence.h>

#include <c10/util/Type.h>
#include <fmt/format.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>

#include <algorithm>
#include <map>

#include "runtime/model/layers.h"

// The front end for `nn::Sequential`. No other file of the runtime includes torch::nn, which is
// slow to compile.

namespace millrace {
namespace {

using at::Tensor;
using torch::nn::AnyModule;
using torch::nn::AnyValue;
using torch::nn::Module;

/// Calls `function` with the two to four tensors as separate arguments.
template <class Function>
AnyValue call_with_each(const std::vector<Tensor>& each, Function function) {
  switch (each.size()) {
    case 2:
      return function(each[0], each[1]);
    case 3:
      return function(each[0], each[1], each[2]);
    case 4:
      return function(each[0], each[1], each[2], each[3]);
    default:
      throw InvalidArgument(fmt::format(
          "a tuple or argument list has 2 to 4 tensors, not {}; use a vector", each.size()));
  }
}

AnyValue call(AnyModule& module, const Value& input) {
  switch (input.form()) {
    case Value::Form::vector:
      return module.any_forward(input.tensors());
    case Value::Form::tuple:
      return call_with_each(input.tensors(), [&](const auto&... each) {
        return module.any_forward(std::tuple(each...));
      });
    case Value::Form::arguments:
      return call_with_each(input.tensors(),
                            [&](const auto&... each) { return module.any_forward(each...); });
    case Value::Form::tensor:
      break;
  }
  return module.any_forward(input.tensor());
}

template <class Type, class... Others>
Value to_value(AnyValue& output) {
  if (Type* typed = output.try_get<Type>()) {
    return Value(std::move(*typed));
  }
  if constexpr (sizeof...(Others) > 0) {
    return to_value<Others...>(output);
  } else {
    throw InvalidArgument(fmt::format(
        "it returns a {}, but a layer must return a Tensor, a vector of them, or a tuple of 2 to "
        "4; wrap it and the next layer in one module",
        c10::demangle(output.type_info().name())));
  }
}

Value run_module(AnyModule& module, const Value& input) {
  AnyValue output = call(module, input);
  return to_value<Tensor, std::tuple<Tensor, Tensor>, std::vector<Tensor>,
                  std::tuple<Tensor, Tensor, Tensor>, std::tuple<Tensor, Tensor, Tensor, Tensor>>(
      output);
}

std::vector<NamedTensor> with_prefix(const std::string& prefix,
                                     const torch::OrderedDict<std::string, Tensor>& tensors) {
  std::vector<NamedTensor> named;
  for (const auto& item : tensors) {
    named.push_back({prefix + item.key(), item.value()});
  }
  return named;
}

/// A subclass of one of libtorch's modules has a name of its own.
bool is_static_module(const std::shared_ptr<Module>& pointer) {
  const Module& module = *pointer;
  const std::string type = c10::demangle(typeid(module).name());
  // These two kinds call functions that the user has given them.
  const bool is_libtorchs = type.starts_with("torch::nn::") &&
                            !type.starts_with("torch::nn::Functional") &&
                            !type.starts_with("torch::nn::Transformer");
  return is_libtorchs || type.starts_with("millrace::SequenceImpl<") ||
         dynamic_cast<const StaticModule*>(&module) != nullptr;
}

class ModuleMode final : public TrainingMode {
 public:
  explicit ModuleMode(std::shared_ptr<Module> module) : module_(std::move(module)) {}

  [[nodiscard]] bool is_training() const override { return module_->is_training(); }
  void train(bool on) override { module_->train(on); }

 private:
  std::shared_ptr<Module> module_;
};

/// One for each module, however many layers run it.
using ModuleModes = std::map<const Module*, std::shared_ptr<TrainingMode>>;

void collect(const torch::nn::SequentialImpl& sequence, const std::string& prefix,
             ModuleModes& modes, std::vector<Layer>& layers) {
  const auto children = sequence.named_children();
  auto child = children.begin();
  for (const AnyModule& any : sequence) {
    const std::shared_ptr<Module> module = any.ptr();
    child = std::find_if(child, children.end(), [&](const auto& c) { return c.value() == module; });
    if (child == children.end()) {
      throw InvalidArgument(fmt::format(
          "a {} runs in the Sequential but is not its child; build it with push_back alone",
          module->name()));
    }
    const std::string name = prefix + (child++)->key();
    if (const auto* nested = module->as<detail::FlattenedSequence>()) {
      collect(*nested, name + ".", modes, layers);
    } else {
      layers.push_back({
          .name = name,
          .forward = [own = any](const Value& input) mutable { return run_module(own, input); },
          .parameters = with_prefix(name + ".", module->named_parameters()),
          .buffers = with_prefix(name + ".", module->named_buffers()),
          .is_static = std::ranges::all_of(module->modules(), is_static_module),
      });
      for (const std::shared_ptr<Module>& part : module->modules()) {
        layers.back().modes.push_back(
            modes.try_emplace(part.get(), std::make_shared<ModuleMode>(part)).first->second);
      }
    }
  }
  // What the sequence itself has registered, such as the loss's temperature, goes with its end.
  if (!layers.empty()) {
    std::ranges::move(with_prefix(prefix, sequence.named_parameters(/*recurse=*/false)),
                      std::back_inserter(layers.back().parameters));
    std::ranges::move(with_prefix(prefix, sequence.named_buffers(/*recurse=*/false)),
                      std::back_inserter(layers.back().buffers));
  }
}

/// `head->weight = embedding->weight` is how weights get tied in C++, but unlike in Python it
/// leaves the old tensor registered. This lists the one that the module really uses.
void follow_assigned_weights(const torch::nn::Sequential& net, std::vector<Layer>& layers) {
  const std::vector<Tensor> registered = net->parameters();
  std::map<std::string, Tensor> used;
  for (const auto& item : net->named_modules("", /*include_self=*/false)) {
    if (const auto* linear = item.value()->as<torch::nn::LinearImpl>()) {
      used[item.key() + ".weight"] = linear->weight;
    } else if (const auto* embedding = item.value()->as<torch::nn::EmbeddingImpl>()) {
      used[item.key() + ".weight"] = embedding->weight;
    }
  }
  for (Layer& layer : layers) {
    for (auto& [name, tensor] : layer.parameters) {
      const auto found = used.find(name);
      if (found != used.end() && !found->second.is_same(tensor) &&
          std::ranges::any_of(registered, [&](auto& t) { return t.is_same(found->second); })) {
        tensor = found->second;
      }
    }
  }
}

}  // namespace

std::vector<Layer> detail::flatten(const torch::nn::Sequential& net) {
  std::vector<Layer> layers;
  if (!net.is_empty()) {
    ModuleModes modes;
    collect(*net, "", modes, layers);
    follow_assigned_weights(net, layers);
  }
  return layers;
}

}  // namespace millrace
