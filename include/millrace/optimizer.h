#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <variant>

namespace millrace {

// The formulas and defaults are PyTorch's.

struct Adam {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
};

struct AdamW {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;
};

struct SGD {
  double lr = 1e-3;
  double momentum = 0;
  double weight_decay = 0;
  bool nesterov = false;
};

struct Adadelta {
  double lr = 1;
  double rho = 0.9;
  double eps = 1e-6;
  double weight_decay = 0;
};

/// One update of one parameter, as a CustomOptimizer sees it.
struct ParameterUpdate {
  const std::string& name;
  /// To be changed in place.
  const at::Tensor& weight;
  const at::Tensor& gradient;
  /// Empty at first, and kept for this parameter from one update to the next. A checkpoint gives
  /// it back on the weight's device.
  std::map<std::string, at::Tensor>& state;
  /// Counts this parameter's updates from 1.
  std::int64_t step;
  double lr;
  double weight_decay;
};

/// Your own rule. Stages call `update` from their threads at once, each for its own parameters,
/// with gradients off and their stream current.
struct CustomOptimizer {
  double lr = 1e-3;
  std::function<void(const ParameterUpdate&)> update{};
  double weight_decay = 0;
};

using Optimizer = std::variant<Adam, AdamW, SGD, CustomOptimizer, Adadelta>;

double learning_rate(const Optimizer& optimizer);
double weight_decay(const Optimizer& optimizer);

/// The name that a checkpoint has for it, such as "adam".
const char* name_of(const Optimizer& optimizer);

/// How one parameter departs from the optimizer's settings.
struct ParameterOptions {
  double lr_scale = 1;
  std::optional<double> weight_decay{};
  /// Its place in the list that `Pipeline::set_groups` takes.
  int group = 0;
};

}  // namespace millrace
