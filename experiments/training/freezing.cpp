#include "experiments/training/freezing.h"

#include <millrace/error.h>

#include <fmt/format.h>
#include <fnmatch.h>
#include <torch/nn/module.h>

#include <algorithm>

namespace millrace::experiments {

void freeze(torch::nn::Module& net, const std::vector<std::string>& globs) {
  if (globs.empty()) {
    return;
  }
  const auto parameters = net.named_parameters();
  for (const std::string& glob : globs) {
    bool has_matched = false;
    const auto matches = [&](const std::string& name) {
      const bool does = ::fnmatch(glob.c_str(), name.c_str(), 0) == 0 ||
                        ::fnmatch((glob + ".*").c_str(), name.c_str(), 0) == 0;
      has_matched = has_matched || does;
      return does;
    };
    for (const auto& parameter : parameters) {
      if (matches(parameter.key())) {
        parameter->set_requires_grad(false);
      }
    }
    for (const auto& module : net.named_modules({}, /*include_self=*/false)) {
      const auto own = module.value()->parameters(/*recurse=*/false);
      const auto is_chosen = [&](const auto& each) { return matches(module.key() + "." + each); };
      const auto names = module.value()->named_parameters(/*recurse=*/false).keys();
      if (module.value()->named_buffers(/*recurse=*/false).contains("running_mean") &&
          std::ranges::none_of(own, &at::Tensor::requires_grad) &&
          (is_chosen("running_mean") || std::ranges::any_of(names, is_chosen))) {
        module.value()->eval();
      }
    }
    if (!has_matched) {
      throw InvalidArgument(fmt::format(
          "--freeze {} matches none of the model's parameters{}", glob,
          parameters.is_empty() ? ""
                                : fmt::format(", which are named from '{}' to '{}'",
                                              parameters.front().key(), parameters.back().key())));
    }
  }
  if (std::ranges::none_of(parameters.values(), &at::Tensor::requires_grad)) {
    throw InvalidArgument("--freeze leaves no parameter to train");
  }
}

}  // namespace millrace::experiments
