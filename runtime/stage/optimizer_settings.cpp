#include "runtime/stage/optimizer_settings.h"

#include <millrace/error.h>

#include <fmt/format.h>

#include <array>
#include <cmath>

namespace millrace {
namespace {

template <class AdamLike>
void validate_own(const AdamLike& adam) {
  require_not_negative("optimizer's eps", adam.eps);
  for (const double beta : {adam.beta1, adam.beta2}) {
    if (std::isnan(beta) || beta < 0 || beta >= 1) {
      throw InvalidArgument(fmt::format("one of Adam's betas is {}; give one in [0, 1)", beta));
    }
  }
}

void validate_own(const SGD& sgd) {
  require_not_negative("momentum", sgd.momentum);
  if (sgd.nesterov && sgd.momentum == 0) {
    throw InvalidArgument("Nesterov's method needs a momentum above 0");
  }
}

void validate_own(const CustomOptimizer& custom) {
  if (!custom.update) {
    throw InvalidArgument("the CustomOptimizer has no update function");
  }
}

void validate_own(const Adadelta& adadelta) {
  require_not_negative("optimizer's eps", adadelta.eps);
  if (std::isnan(adadelta.rho) || adadelta.rho < 0 || adadelta.rho > 1) {
    throw InvalidArgument(fmt::format("Adadelta's rho is {}; give one from 0 to 1", adadelta.rho));
  }
}

}  // namespace

void require_not_negative(std::string_view name, double value) {
  if (!std::isfinite(value) || value < 0) {
    throw InvalidArgument(fmt::format("the {} is {}; give a number from 0 up", name, value));
  }
}

void validate(const Optimizer& optimizer) {
  require_not_negative("learning rate", learning_rate(optimizer));
  require_not_negative("weight decay", weight_decay(optimizer));
  std::visit([](const auto& settings) { validate_own(settings); }, optimizer);
}

double learning_rate(const Optimizer& optimizer) {
  return std::visit([](const auto& settings) { return settings.lr; }, optimizer);
}

Optimizer for_timing(Optimizer optimizer) {
  if (std::holds_alternative<CustomOptimizer>(optimizer)) {
    optimizer = Adam{};
  }
  std::visit([](auto& settings) { settings.lr = 0; }, optimizer);
  return optimizer;
}

double weight_decay(const Optimizer& optimizer) {
  return std::visit([](const auto& settings) { return settings.weight_decay; }, optimizer);
}

const char* name_of(const Optimizer& optimizer) {
  constexpr std::array kNames{"adam", "adamw", "sgd", "custom", "adadelta"};
  static_assert(kNames.size() == std::variant_size_v<Optimizer>);
  return kNames.at(optimizer.index());
}

std::vector<std::string> moments_of(const Optimizer& optimizer) {
  if (const auto* sgd = std::get_if<SGD>(&optimizer)) {
    return std::vector<std::string>(sgd->momentum != 0 ? 1 : 0, "momentum_buffer");
  }
  if (std::holds_alternative<Adadelta>(optimizer)) {
    return {"square_avg", "acc_delta"};
  }
  return {"exp_avg", "exp_avg_sq"};
}

}  // namespace millrace
