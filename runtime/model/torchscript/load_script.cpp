// The headers in this folder are parts of this one translation unit: libtorch's JIT headers take
// too long to compile for each to have its own.

#include <millrace/script.h>
#include <millrace/sequence.h>

#include <fmt/format.h>

#include <algorithm>
#include <tuple>
#include <type_traits>

#include "runtime/model/torchscript/adaptor.h"
#include "runtime/model/torchscript/archive.h"
#include "runtime/model/torchscript/modes.h"
#include "runtime/model/torchscript/steps.h"

namespace millrace {
namespace script {
namespace {

using at::Tensor;

/// Calls `use` with the `std::type_identity` of the C++ type for `type`, if layers can pass it.
template <class Use>
bool with_cpp_type(const c10::TypePtr& type, const Use& use) {
  const auto use_if_matches = [&]<class T>(std::type_identity<T> identity) {
    const bool matches = type->isSubtypeOf(*c10::getTypePtrCopy<T>());
    if (matches) {
      use(identity);
    }
    return matches;
  };
  return use_if_matches(std::type_identity<Tensor>{}) ||
         use_if_matches(std::type_identity<std::vector<Tensor>>{}) ||
         use_if_matches(std::type_identity<std::tuple<Tensor, Tensor>>{}) ||
         use_if_matches(std::type_identity<std::tuple<Tensor, Tensor, Tensor>>{}) ||
         use_if_matches(std::type_identity<std::tuple<Tensor, Tensor, Tensor, Tensor>>{});
}

bool is_supported(const c10::TypePtr& type) {
  return with_cpp_type(type, [](auto /*identity*/) {});
}

bool has_supported_types(const Step& step) {
  return is_supported(step.input_type()) && is_supported(step.output_type());
}

/// Appends a `Kind<Output, Input>` with the step's name and types, and returns it as a `Base`.
template <class Base, template <class, class> class Kind, class... Arguments>
Base& append(torch::nn::SequentialImpl& sequence, const Step& step, const Arguments&... arguments) {
  with_cpp_type(step.output_type(), [&]<class Output>(std::type_identity<Output>) {
    with_cpp_type(step.input_type(), [&]<class Input>(std::type_identity<Input>) {
      sequence.push_back(std::string(step.name),
                         std::make_shared<Kind<Output, Input>>(arguments...));
    });
  });
  return dynamic_cast<Base&>(*sequence.ptr(sequence.size() - 1));
}

/// Empty if the step must stay one layer.
std::vector<Step> inner_steps(const Step& step) {
  const jit::Module& module = step.callee;
  const bool has_own_tensors = module.parameters(/*recurse=*/false).size() > 0 ||
                               module.buffers(/*recurse=*/false).size() > 0;
  if (!is_sequential(module) || !step.only_calls || has_own_tensors) {
    return {};
  }
  std::vector<Step> steps = split_into_steps(module, *step.only_calls);
  return std::ranges::all_of(steps, has_supported_types) ? steps : std::vector<Step>{};
}

void append_steps(torch::nn::SequentialImpl& sequence, const std::vector<Step>& steps,
                  const std::string& prefix, const std::vector<FixedMode>& fixed_modes,
                  const std::filesystem::path& file) {
  for (const Step& step : steps) {
    const std::string path = prefix + step.name + ".";
    if (const std::vector<Step> inner = inner_steps(step); !inner.empty()) {
      auto& nested = append<torch::nn::SequentialImpl, SequenceImpl>(sequence, step);
      nested.train(step.callee.is_training());
      append_steps(nested, inner, path, fixed_modes, file);
      continue;
    }
    std::vector<FixedMode> inside;
    std::ranges::copy_if(fixed_modes, std::back_inserter(inside), [&](const FixedMode& fixed) {
      return (fixed.module + ".").starts_with(path);
    });
    const Runner& layer = append<Runner, Layer>(sequence, step, step, inside);
    if (!layer.hidden_state().empty()) {
      refuse(file, fmt::format("keeps state in '{}{}', which is not a buffer, so no checkpoint "
                               "would have it; register it with register_buffer, as a tensor",
                               path, layer.hidden_state().front()));
    }
  }
}

bool renormalises_an_embedding(const jit::Node& node) {
  if (node.kind() != c10::prim::CallFunction) {
    return node.kind() == c10::Symbol::aten("embedding_renorm_");
  }
  const jit::Function& callee = *node.input(0)->type()->expectRef<c10::FunctionType>().function();
  const std::optional<int> place = callee.getSchema().argumentIndexWithName("max_norm");
  return place && callee.name().starts_with("embedding") && !node.input(*place + 1)->mustBeNone();
}

void check_has_no_max_norm(const jit::Module& model, const std::filesystem::path& path) {
  for (const auto& [name, module] : model.named_modules()) {
    for (const jit::Method& method : module.get_methods()) {
      for (const jit::Node* node : all_nodes(*method.graph())) {
        if (renormalises_an_embedding(*node)) {
          refuse(path, fmt::format("has an embedding '{}' with a max_norm, which TorchScript does "
                                   "not apply; leave it out, or normalise the embedding's output",
                                   name));
        }
      }
    }
  }
}

void check_is_trainable_sequential(const jit::Module& model, const std::filesystem::path& path) {
  if (!model.hasattr("training")) {
    refuse(path,
           "holds a frozen model, whose weights have become constants; save it without "
           "torch.jit.freeze or optimize_for_inference");
  }
  if (!is_sequential(model)) {
    refuse(path, fmt::format("holds a {}, but only torch.nn.Sequential itself can be cut into "
                             "stages; save nn.Sequential(...) of the model's parts, in order",
                             python_class(model)));
  }
  if (model.children().size() == 0) {
    refuse(path, "holds an empty Sequential; add the layers before saving");
  }
  if (!model.find_method("forward")) {
    refuse(path, fmt::format("holds no forward method; save the model with {}", kHowToSave));
  }
}

std::vector<Step> checked_steps(const jit::Module& model, const std::filesystem::path& path) {
  std::vector<Step> steps = split_into_steps(model, "forward");
  if (steps.empty() || !model.type()->getForwardHooks().empty() ||
      !model.type()->getForwardPreHooks().empty()) {
    refuse(path,
           "holds a Sequential that does more than pass a value from layer to layer, as when it "
           "or one of its layers has a hook; move that work into a layer's forward");
  }
  for (const Step& step : steps) {
    if (!has_supported_types(step)) {
      refuse(path,
             fmt::format("has a layer '{}' ({}) that takes {} and returns {}; wrap it so that "
                         "both are a Tensor, a tuple of 2 to 4 or a list of Tensors",
                         step.name, python_class(step.callee), step.input_type()->annotation_str(),
                         step.output_type()->annotation_str()));
    }
  }
  return steps;
}

}  // namespace
}  // namespace script

ScriptModel load_script(const std::filesystem::path& path) {
  torch::jit::Module model = script::read_archive(path);
  script::check_is_trainable_sequential(model, path);
  script::check_has_no_max_norm(model, path);
  ScriptModel result;
  if (!model.is_training()) {
    result.warnings.emplace_back(
        "the model was saved in evaluation mode, and all of it was switched to training mode; to "
        "keep a part in evaluation mode, call eval() on that part alone before saving");
  }
  const std::vector<script::FixedMode> fixed_modes = script::prepare_modes(model);
  script::register_tensors(model, *result.net);
  script::append_steps(*result.net, script::checked_steps(model, path), "", fixed_modes, path);
  return result;
}

}  // namespace millrace
