#include "experiments/training/model.h"

#include <millrace/error.h>
#include <millrace/script.h>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/native/ConvUtils.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <mutex>
#include <unordered_set>
#include <utility>

#include "experiments/training/freezing.h"

namespace millrace::experiments {
namespace {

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

void configure_libtorch(const Config& config) {
  at::globalContext().setBenchmarkCuDNN(config.cudnn_benchmark == "on");
  // Emptying the cache frees device memory, which waits for all streams: also for a receive
  // whose sender is waiting for this very stage.
  at::native::_cudnn_set_conv_benchmark_empty_cache(false);
  if (!config.tf32.empty()) {
    at::globalContext().setAllowTF32CuBLAS(config.tf32 == "on");
    at::globalContext().setAllowTF32CuDNN(config.tf32 == "on");
  }
}

bool is_built_in(const std::string& model) {
  return std::ranges::count(models::names(), model) > 0;
}

Model make_model(const ModelSpec& spec, std::uint64_t seed) {
  seed_weights(seed);
  auto [net, warnings] = build(spec.name, spec.shape);
  Model model{.net = std::make_shared<const torch::nn::Sequential>(net),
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
