#include "experiments/training/network.h"

#include <millrace/error.h>
#include <millrace/exported.h>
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
#include <fstream>
#include <mutex>
#include <set>
#include <unordered_set>
#include <utility>

#include "experiments/data/formats/image_dataset.h"
#include "runtime/model/layers.h"
#include "runtime/model/random.h"

namespace millrace::experiments {
namespace {

Loss smoothed_cross_entropy(const LossSpec& spec) {
  const auto loss = [spec](const at::Tensor& logits, const at::Tensor& target) {
    const at::Tensor mean = at::cross_entropy_loss(logits, target, {}, at::Reduction::Mean,
                                                   kNoLabel, spec.label_smoothing);
    return spec.has_ignored_labels ? at::where(target.ne(kNoLabel).any(), mean, 0) : mean;
  };
  return {loss, cross_entropy.weight(), /*is_static=*/true};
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
  return {loss, count_rows, /*is_static=*/true};
}

bool matches(const std::string& glob, const std::string& name) {
  return ::fnmatch(glob.c_str(), name.c_str(), 0) == 0 ||
         ::fnmatch((glob + ".*").c_str(), name.c_str(), 0) == 0;
}

/// Turns off `requires_grad` for each parameter whose dotted name, or whose module's name, matches
/// one of the globs. Returns the names of the batch norms that this leaves nothing to train in.
std::set<std::string> freeze(const std::vector<Layer>& layers,
                             const std::vector<std::string>& globs) {
  std::vector<NamedTensor> parameters;
  for (const Layer& layer : layers) {
    std::ranges::copy(layer.parameters, std::back_inserter(parameters));
  }
  const auto is_trainable = [](const NamedTensor& each) { return each.tensor.requires_grad(); };
  constexpr std::string_view kStatistic = ".running_mean";
  std::set<std::string> norms;
  for (const std::string& glob : globs) {
    bool has_matched = false;
    for (const auto& [name, parameter] : parameters) {
      if (matches(glob, name)) {
        parameter.set_requires_grad(false);
        has_matched = true;
      }
    }
    for_each_tensor(layers, [&](const NamedTensor& statistic) {
      if (!statistic.name.ends_with(kStatistic)) {
        return;
      }
      const std::string norm = statistic.name.substr(0, statistic.name.size() - kStatistic.size());
      bool is_chosen = matches(glob, statistic.name);
      bool trains = false;
      for (const NamedTensor& parameter : parameters) {
        if (parameter.name.substr(0, parameter.name.rfind('.')) == norm) {
          is_chosen = is_chosen || matches(glob, parameter.name);
          trains = trains || is_trainable(parameter);
        }
      }
      if (is_chosen && !trains) {
        norms.insert(norm);
        has_matched = true;
      }
    });
    if (!has_matched) {
      throw InvalidArgument(fmt::format(
          "--freeze {} matches none of the model's parameters{}", glob,
          parameters.empty() ? ""
                             : fmt::format(", which are named from '{}' to '{}'",
                                           parameters.front().name, parameters.back().name)));
    }
  }
  if (!globs.empty() && std::ranges::none_of(parameters, is_trainable)) {
    throw InvalidArgument("--freeze leaves no parameter to train");
  }
  return norms;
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
        fmt::format("--model cannot be '{}'; give an exported or a TorchScript file, or one of {}",
                    name, fmt::join(models::names(), ", ")));
  }
  return load_script(name);
}

Network from_modules(const NetworkSpec& spec) {
  // The timing networks compute their weights from their draws.
  std::optional<DeferredDraws> draws;
  if (is_built_in(spec.name) && models::is_classifier(spec.name)) {
    draws.emplace(spec.seed);
  }
  auto [net, warnings] = build(spec.name, spec.shape);
  Network network{.layers = Model(net).layers(), .warnings = std::move(warnings)};
  if (draws) {
    draws->defer(network.layers, spec.dtype.value_or(at::kFloat));
  }
  const std::set<std::string> norms = freeze(network.layers, spec.frozen);
  for (const auto& module : net->named_modules({}, /*include_self=*/false)) {
    if (norms.contains(module.key())) {
      module.value()->eval();
    }
  }
  return network;
}

Network from_graph(const NetworkSpec& spec) {
  Network network{.layers = load_model(spec.name, /*defers=*/true).layers()};
  const std::set<std::string> norms = freeze(network.layers, spec.frozen);
  for (const Layer& layer : network.layers) {
    for (const auto& [name, buffer] : layer.buffers) {
      if (norms.contains(name.substr(0, name.rfind('.')))) {
        layer.modes.front()->train(false);
      }
    }
    for (const auto& [name, parameter] : layer.parameters) {
      // The graph's own casts and constants are of the dtype that it was exported in.
      if (parameter.scalar_type() != spec.dtype.value_or(parameter.scalar_type())) {
        throw InvalidArgument(
            fmt::format("{} has {} weights, but --dtype is {}; export the model in that dtype",
                        spec.name, c10::getDtypeNames(parameter.scalar_type()).first,
                        c10::getDtypeNames(*spec.dtype).first));
      }
    }
  }
  return network;
}

}  // namespace

Loss make_loss(const LossSpec& spec, std::int64_t classes) {
  switch (spec.kind) {
    case LossKind::cross_entropy:
      return smoothed_cross_entropy(spec);
    case LossKind::squared_error:
      return {squared_error, count_rows, /*is_static=*/true};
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

void Network::start_from(const std::string& name, const TensorSource& source) {
  const at::Tensor& tensor = state.at(name);
  if (!is_placeholder(tensor)) {
    tensor.detach().copy_(source());
    return;
  }
  for (Layer& layer : layers) {
    for (const NamedTensor& parameter : layer.parameters) {
      if (parameter.tensor.is_same(tensor)) {
        layer.sources[parameter.name] = source;
      }
    }
  }
}

bool is_exported(const std::string& model) {
  // A safetensors file starts with 8 bytes of length and a JSON object.
  constexpr int kLengthBytes = 8;
  std::error_code ignored;
  return !is_built_in(model) &&
         (model.ends_with(".millrace") ||
          (std::filesystem::is_regular_file(model, ignored) &&
           std::ifstream(model, std::ios::binary).seekg(kLengthBytes).get() == '{'));
}

Network make_network(const NetworkSpec& spec) {
  seed_weights(spec.seed);
  const bool is_graph = is_exported(spec.name);
  Network network = is_graph ? from_graph(spec) : from_modules(spec);
  network.spec = spec;
  std::unordered_set<const void*> counted;  // A tied parameter has several names.
  for (const Layer& layer : network.layers) {
    for (const auto& [name, parameter] : layer.parameters) {
      if (counted.insert(parameter.unsafeGetTensorImpl()).second) {
        network.parameter_count += parameter.numel();
        network.frozen_count += parameter.requires_grad() ? 0 : parameter.numel();
      }
    }
  }
  for_each_tensor(network.layers, [&](const NamedTensor& named) {
    const auto& [name, tensor] = named;
    network.state.emplace(name, tensor);
    if (!is_graph && spec.dtype && tensor.is_floating_point() && !is_placeholder(tensor)) {
      tensor.set_data(tensor.detach().to(*spec.dtype));
    }
  });
  return network;
}

}  // namespace millrace::experiments
