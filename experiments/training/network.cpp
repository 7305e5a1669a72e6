#include "experiments/training/network.h"

#include <millrace/error.h>
#include <millrace/script.h>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/native/ConvUtils.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/mse_loss.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fnmatch.h>
#include <torch/nn/module.h>

#include <algorithm>
#include <filesystem>
#include <mutex>
#include <unordered_set>
#include <utility>

#include "experiments/data/formats/image_dataset.h"

namespace millrace::experiments {
namespace {

Loss smoothed_cross_entropy(const LossSpec& spec) {
  const auto loss = [spec](const at::Tensor& logits, const at::Tensor& target) {
    const at::Tensor mean = at::cross_entropy_loss(logits, target, {}, at::Reduction::Mean,
                                                   kNoLabel, spec.label_smoothing);
    return spec.has_ignored_labels ? at::where(target.ne(kNoLabel).any(), mean, 0) : mean;
  };
  return {loss, cross_entropy.weight()};
}

/// A whole number is the value to predict if there is one output, and otherwise a class.
at::Tensor squared_error(const at::Tensor& output, const at::Tensor& target) {
  if (target.is_floating_point() || output.dim() != target.dim() + 1) {
    return mean_squared_error(output, target.to(target.is_floating_point() ? target.scalar_type()
                                                                           : output.scalar_type()));
  }
  const at::Tensor column = target.unsqueeze(1);
  return mean_squared_error(output, output.size(1) == 1
                                        ? column.to(output.scalar_type())
                                        : at::zeros_like(output).scatter_(1, column, 1));
}

Loss loss_for_timing(LossKind kind, std::int64_t classes) {
  const auto loss = [=](const Value& outputs, const at::Tensor& labels) {
    const at::Tensor& output = outputs.tensors().front();
    if (kind == LossKind::whichever_fits && output.dim() == 2 && output.size(1) > 1) {
      return at::cross_entropy_loss(output, labels.remainder(output.size(1)));
    }
    std::vector<std::int64_t> column(std::max<std::int64_t>(output.dim(), 1), 1);
    column.front() = -1;
    const at::Tensor wanted = labels.to(output.scalar_type()).add(0.5).div(classes);
    return at::mse_loss(output, wanted.view(column).expand_as(output));
  };
  return {loss, count_rows};
}

/// Turns off `requires_grad` for each parameter whose dotted name, or whose module's name, matches
/// one of the globs. A batch norm with no trainable parameter left also keeps its statistics.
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

void seed_weights(std::uint64_t seed) {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  generator.set_current_seed(seed);
}

bool names_a_file(const std::filesystem::path& name) {
  std::error_code ignored;
  return name.has_extension() || name.has_parent_path() || std::filesystem::exists(name, ignored);
}

ScriptModel build(const std::string& name, const models::Shape& shape) {
  if (is_built_in(name)) {
    try {
      return {.net = models::make(name, shape), .warnings = {}};
    } catch (const c10::Error&) {
      throw InvalidArgument(fmt::format(
          "--model {} is too large for this host's memory with images of {}x{} and {} outputs",
          name, shape.width, shape.height, shape.classes));
    }
  }
  if (!names_a_file(name)) {
    throw InvalidArgument(
        fmt::format("--model cannot be '{}'; give a TorchScript file or one of {}", name,
                    fmt::join(models::names(), ", ")));
  }
  return load_script(name);
}

}  // namespace

Loss make_loss(const LossSpec& spec, std::int64_t classes) {
  switch (spec.kind) {
    case LossKind::cross_entropy:
      return smoothed_cross_entropy(spec);
    case LossKind::squared_error:
      return {squared_error, count_rows};
    default:
      return loss_for_timing(spec.kind, classes);
  }
}

Metric make_metric(const LossSpec& spec) {
  return [kind = spec.kind](const Value& output, const Value& target) {
    if (kind == LossKind::cross_entropy) {
      const at::Tensor& labels = target.tensor();
      return count_correct(output, labels.is_floating_point() ? labels.argmax(1) : labels);
    }
    const at::Tensor& scores = output.tensor();
    const bool has_classes = scores.dim() == target.tensor().dim() + 1 && scores.size(1) > 1;
    return has_classes ? count_correct(output, target) : at::Tensor();
  };
}

std::string name_of(LossKind kind) {
  return kind == LossKind::cross_entropy ? "cross-entropy" : "mse";
}

void configure_libtorch(const Config& config) {
  at::globalContext().setBenchmarkCuDNN(config.cudnn_benchmark);
  // Emptying the cache frees device memory, which waits for all streams: also for a receive
  // whose sender is waiting for this very stage.
  at::native::_cudnn_set_conv_benchmark_empty_cache(false);
  if (config.tf32.has_value()) {
    at::globalContext().setAllowTF32CuBLAS(*config.tf32);
    at::globalContext().setAllowTF32CuDNN(*config.tf32);
  }
}

bool is_built_in(const std::string& model) {
  return std::ranges::count(models::names(), model) > 0;
}

Network make_network(const NetworkSpec& spec, std::uint64_t seed) {
  seed_weights(seed);
  auto [net, warnings] = build(spec.name, spec.shape);
  Network model{.net = std::make_shared<const torch::nn::Sequential>(net),
                .layers = Model(net).layers(),
                .warnings = std::move(warnings),
                .spec = spec};

  freeze(*net, spec.frozen);
  std::unordered_set<const void*> counted;  // A tied parameter has several names.
  for (const auto& parameter : net->named_parameters()) {
    model.state.emplace(parameter.key(), parameter.value());
    if (counted.insert(parameter->unsafeGetTensorImpl()).second) {
      model.parameter_count += parameter->numel();
      model.frozen_count += parameter->requires_grad() ? 0 : parameter->numel();
    }
  }
  for (const auto& buffer : net->named_buffers()) {
    model.state.emplace(buffer.key(), buffer.value());
  }
  // Module::to would also convert integer buffers, such as batch norm's counter.
  for (const auto& [key, tensor] : model.state) {
    if (tensor.is_floating_point() && tensor.scalar_type() != spec.dtype) {
      tensor.set_data(tensor.detach().to(spec.dtype));
    }
  }
  return model;
}

}  // namespace millrace::experiments
