#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "experiments/config.h"
#include "experiments/training/losses.h"
#include "models/registry.h"

namespace millrace::experiments {

using NamedTensors = std::map<std::string, at::Tensor>;

/// All that another process needs to build the same network, but for its weights.
struct ModelSpec {
  /// Of a built-in model, or of a TorchScript file.
  std::string name{};
  models::Shape shape{};
  at::ScalarType dtype = at::kFloat;
  LossSpec loss{};
  /// As `--freeze` gives them.
  std::vector<std::string> frozen{};
};

/// A network, held so that its users need not compile libtorch's module headers.
struct Model {
  std::shared_ptr<const torch::nn::Sequential> net{};
  /// Its own parameters and buffers, named as in `state_dict()`.
  NamedTensors state{};
  std::int64_t parameter_count = 0;
  std::int64_t frozen_count = 0;
  std::vector<std::string> warnings{};
  ModelSpec spec{};

  [[nodiscard]] Loss loss() const { return make_loss(spec.loss, spec.shape.classes); }
  [[nodiscard]] Metric metric() const { return make_metric(spec.loss); }
};

/// Applies `--tf32` and `--cudnn-benchmark`, which libtorch keeps for the whole process.
void configure_libtorch(const Config& config);

bool is_built_in(const std::string& model);

/// Builds a built-in model, with weights drawn from `seed`, or loads the file. Throws
/// InvalidArgument.
Model make_model(const ModelSpec& spec, std::uint64_t seed);

}  // namespace millrace::experiments
