#include "runtime/stage/updater.h"

#include <millrace/error.h>

#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_addcmul.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_foreach_div.h>
#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/_foreach_sqrt.h>
#include <ATen/ops/_foreach_sub.h>
#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_sgd.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <deque>

#include "runtime/kernels/optimizer_step.h"
#include "runtime/util/tensors.h"

namespace millrace {
namespace {

bool same_layout(const at::Tensor& a, const at::Tensor& b) {
  for (std::int64_t dim = 0; dim < a.dim(); ++dim) {
    if (a.size(dim) > 1 && a.stride(dim) != b.stride(dim)) {
      return false;
    }
  }
  return true;
}

/// A CustomOptimizer's count of a parameter's updates.
constexpr const char* kUpdatesKey = "millrace_updates";

TensorMap state_of(const std::string& parameter, const TensorMap& saved) {
  const std::string prefix = parameter + ".";
  TensorMap state;
  for (auto each = saved.lower_bound(prefix);
       each != saved.end() && each->first.starts_with(prefix); ++each) {
    state.emplace(each->first.substr(prefix.size()), each->second);
  }
  return state;
}

/// Fills in a step of the kernel, and counts it. `state` gives a tensor of the parameter's state.
template <class Settings>
void describe(const Settings& settings, double lr, double weight_decay,
              c10::function_ref<float*(const std::string&)> state, kernels::OptimizerStep& step) {
  if constexpr (std::is_same_v<Settings, SGD>) {
    step.rate = lr;
    step.weight_decay = weight_decay;
    step.first_moment = settings.momentum == 0 ? nullptr : state("momentum_buffer");
    step.momentum = settings.momentum;
    step.nesterov = settings.nesterov;
  } else if constexpr (std::is_same_v<Settings, Adam> || std::is_same_v<Settings, AdamW>) {
    float& count = *state("step");
    const double steps = count + 1;
    count += step.is_trial ? 0 : 1;
    step.rate = lr / (1 - std::pow(settings.beta1, steps));
    step.weight_decay = std::is_same_v<Settings, Adam> ? weight_decay : 0;
    step.shrinkage = std::is_same_v<Settings, Adam> ? 1 : 1 - (lr * weight_decay);
    step.first_moment = state("exp_avg");
    step.second_moment = state("exp_avg_sq");
    step.first_share = 1 - settings.beta1;
    step.second_share = 1 - settings.beta2;
    step.beta2 = settings.beta2;
    step.correction = 1 / std::sqrt(1 - std::pow(settings.beta2, steps));
    step.epsilon = settings.eps;
  }
}

}  // namespace

at::Tensor conform(at::Tensor gradient, const at::Tensor& weight) {
  if (gradient.is_sparse()) {
    gradient = gradient.to_dense();
  }
  if (gradient.is_view() && gradient.use_count() == 1) {
    // A view keeps its base alive, which would count as a second owner of the memory.
    gradient = gradient.variable_data();
  }
  if (gradient.use_count() > 1 || gradient.storage().use_count() > 1 || gradient._is_zerotensor() ||
      !same_layout(gradient, weight)) {
    return at::empty_like(weight).copy_(gradient);
  }
  // CUDA's fused kernels also compare the strides of dimensions of size 1.
  return gradient.strides() == weight.strides()
             ? gradient
             : gradient.as_strided(weight.sizes(), weight.strides());
}

Updater::Updater(const Options& options, std::span<const NamedTensor> parameters, bool on_cpu)
    : optimizer_(options.optimizer),
      runs_own_kernel_(options.own_kernels && on_cpu && kernels::has_microkernels() &&
                       (is_adam() || std::holds_alternative<SGD>(optimizer_))) {
  for (const auto& [name, tensor] : parameters) {
    const ParameterOptions own =
        options.parameter_options ? options.parameter_options(name, tensor) : ParameterOptions{};
    const Group wanted{tensor.scalar_type(), own.lr_scale,
                       own.weight_decay.value_or(weight_decay(optimizer_)), own.group, optimizer_};
    require_not_negative(fmt::format("group of '{}'", name), wanted.number);
    require_not_negative(fmt::format("lr_scale of '{}'", name), wanted.lr_scale);
    require_not_negative(fmt::format("weight decay of '{}'", name), wanted.weight_decay);

    const auto fits = std::ranges::find_if(groups_, [&](const Group& group) {
      return group.type == wanted.type && group.lr_scale == wanted.lr_scale &&
             group.weight_decay == wanted.weight_decay && group.number == wanted.number;
    });
    (fits != groups_.end() ? *fits : groups_.emplace_back(wanted))
        .members.push_back(states_.size());
    states_.push_back({name});
    runs_own_kernel_ = runs_own_kernel_ && tensor.scalar_type() == at::kFloat;
  }
}

void Updater::set_groups(std::span<const Optimizer> settings) {
  for (std::size_t i = 0; !settings.empty() && i < groups_.size(); ++i) {
    Group& group = groups_[i];
    group.settings = settings[group.number];
    group.lr_scale = learning_rate(group.settings);
    group.weight_decay = weight_decay(group.settings);
  }
}

std::vector<at::Tensor> Updater::Due::state(const std::string& key) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(states.size());
  for (std::size_t i = 0; i < states.size(); ++i) {
    at::Tensor& tensor = states[i]->tensors[key];
    if (!tensor.defined()) {
      tensor = at::zeros_like(weights[i]);
    }
    tensors.push_back(tensor);
  }
  return tensors;
}

void Updater::make_counts(Group& group, at::Device memory) {
  if (!group.counts.defined()) {
    const std::int64_t size = std::ssize(group.members);
    group.counts = at::zeros({size}, at::TensorOptions(memory).dtype(at::kFloat));
    for (std::int64_t i = 0; i < size; ++i) {
      states_[group.members[i]].tensors["step"] = group.counts[i];
    }
  }
}

template <class AdamLike, class Rate>
void Updater::apply(const AdamLike& adam, Group& group, Due& due, const Rate& lr) {
  make_counts(group, due.weights.front().device());
  const std::vector<at::Tensor> counts = due.state("step");
  if (counts.size() == group.members.size()) {
    group.counts.add_(1);
  } else {
    at::_foreach_add_(counts, 1);
  }
  const auto update = [&](const auto&... arguments) {
    if constexpr (std::is_same_v<AdamLike, AdamW>) {
      at::_fused_adamw_(arguments...);
    } else {
      at::_fused_adam_(arguments...);
    }
  };
  update(due.weights, due.gradients, due.state("exp_avg"), due.state("exp_avg_sq"),
         at::TensorList(), counts, lr, adam.beta1, adam.beta2, group.weight_decay, adam.eps,
         /*amsgrad=*/false, /*maximize=*/false);
}

template <class Rate>
void Updater::apply(const SGD& sgd, Group& group, Due& due, const Rate& lr) {
  // Without dampening, a buffer of zeros gives the same first step as PyTorch's special case.
  const std::vector<at::Tensor> momenta =
      sgd.momentum == 0 ? std::vector<at::Tensor>() : due.state("momentum_buffer");
  if (due.weights.front().is_cpu() && at::isReducedFloatingType(group.type)) {
    // libtorch's fused CPU kernel silently skips most elements of a 16-bit weight.
    for (std::size_t i = 0; i < due.weights.size(); ++i) {
      at::Tensor step = due.gradients[i].add(due.weights[i], group.weight_decay);
      if (!momenta.empty()) {
        momenta[i].mul_(sgd.momentum).add_(step);
        step = sgd.nesterov ? step.add(momenta[i], sgd.momentum) : momenta[i];
      }
      due.weights[i].sub_(step.to(at::kFloat).mul(lr));
    }
    return;
  }
  at::_fused_sgd_(due.weights, due.gradients, momenta, group.weight_decay, sgd.momentum, lr,
                  /*dampening=*/0, sgd.nesterov, /*maximize=*/false, /*is_first_step=*/false);
}

template <class Rate>
void Updater::apply(const Adadelta& adadelta, Group& group, Due& due, const Rate& lr) {
  const auto blend_in_square = [&](at::TensorList means, at::TensorList values) {
    at::_foreach_mul_(means, adadelta.rho);
    at::_foreach_addcmul_(means, values, values, 1 - adadelta.rho);
  };
  const auto root_of = [&](at::TensorList means) {
    std::vector<at::Tensor> roots = at::_foreach_add(means, adadelta.eps);
    at::_foreach_sqrt_(roots);
    return roots;
  };
  const std::vector<at::Tensor> gradients =
      group.weight_decay == 0 ? due.gradients
                              : at::_foreach_add(due.gradients, due.weights, group.weight_decay);
  const std::vector<at::Tensor> gradient_squares = due.state("square_avg");
  const std::vector<at::Tensor> step_squares = due.state("acc_delta");
  blend_in_square(gradient_squares, gradients);
  const std::vector<at::Tensor> steps = root_of(step_squares);
  at::_foreach_div_(steps, root_of(gradient_squares));
  at::_foreach_mul_(steps, gradients);
  blend_in_square(step_squares, steps);
  at::_foreach_mul_(steps, lr);
  at::_foreach_sub_(due.weights, steps);
}

void Updater::apply(const CustomOptimizer& custom, Group& group, Due& due, double lr) {
  for (std::size_t i = 0; i < due.states.size(); ++i) {
    State& state = *due.states[i];
    custom.update({state.name, due.weights[i], due.gradients[i], state.tensors, ++state.updates, lr,
                   group.weight_decay});
  }
}

void Updater::for_each_group(std::span<const at::Tensor> weights,
                             std::span<const at::Tensor> gradients,
                             c10::function_ref<void(Group&, Due&)> work) {
  const c10::NoGradGuard no_grad;
  for (Group& group : groups_) {
    Due due;
    for (const std::size_t member : group.members) {
      if (gradients[member].defined()) {
        due.weights.push_back(weights[member]);
        due.gradients.push_back(gradients[member]);
        due.states.push_back(&states_[member]);
      }
    }
    if (!due.weights.empty()) {
      work(group, due);
    }
  }
}

void Updater::step(std::span<const at::Tensor> weights, std::span<const at::Tensor> gradients,
                   double lr) {
  if (runs_own_kernel_) {
    run_own_kernel(weights, gradients, lr, {}, {});
    return;
  }
  for_each_group(weights, gradients, [&](Group& group, Due& due) {
    std::visit(
        [&](const auto& settings) { this->apply(settings, group, due, lr * group.lr_scale); },
        group.settings);
  });
}

void Updater::step_and_predict(std::span<const at::Tensor> weights,
                               std::span<const at::Tensor> gradients, double lr,
                               std::span<const at::Tensor> predicted, double lookahead) {
  run_own_kernel(weights, gradients, lr, predicted, {.lookahead = static_cast<float>(lookahead)});
  for (std::size_t i = 0; i < states_.size(); ++i) {
    if (predicted[i].defined() && !gradients[i].defined()) {
      predicted[i].copy_(weights[i]);
    }
  }
}

void Updater::run_own_kernel(std::span<const at::Tensor> weights,
                             std::span<const at::Tensor> gradients, double lr,
                             std::span<const at::Tensor> predicted,
                             const kernels::OptimizerStep& common) {
  for (Group& group : groups_) {
    for (const std::size_t member : group.members) {
      if (!gradients[member].defined()) {
        continue;
      }
      const auto state = [&](const std::string& key) {
        at::Tensor& tensor = states_[member].tensors[key];
        tensor = tensor.defined() ? std::move(tensor) : at::zeros_like(weights[member]);
        return tensor.mutable_data_ptr<float>();
      };
      kernels::OptimizerStep step = common;
      step.count = weights[member].numel();
      step.weight = weights[member].mutable_data_ptr<float>();
      step.gradient = gradients[member].const_data_ptr<float>();
      if (!predicted.empty() && predicted[member].defined()) {
        step.predicted = predicted[member].mutable_data_ptr<float>();
      }
      if (is_adam()) {
        make_counts(group, at::kCPU);
      }
      std::visit(
          [&](const auto& settings) {
            describe(settings, lr * group.lr_scale, group.weight_decay, state, step);
          },
          group.settings);
      kernels::take_step(step);
    }
  }
}

void Updater::try_step(std::span<const at::Tensor> weights, std::span<const at::Tensor> gradients,
                       const at::Tensor& scale, double lr, std::span<const at::Tensor> results) {
  if (runs_own_kernel_) {
    run_own_kernel(weights, gradients, lr, results,
                   {.is_trial = true, .gradient_scale = scale.item<float>()});
    return;
  }
  // In parts of about this many numbers, so that the copies of the state take little memory.
  constexpr std::int64_t kPartSize = 1 << 22;
  make_state(weights, gradients);
  const c10::NoGradGuard no_grad;
  for (const Group& group : groups_) {
    const at::Tensor factor = scale.to(group.type);
    for (auto member = group.members.begin(); member != group.members.end();) {
      Due part;
      std::vector<at::Tensor> originals;
      std::deque<State> states;
      for (std::int64_t size = 0; member != group.members.end() && size < kPartSize; ++member) {
        if (gradients[*member].defined()) {
          originals.push_back(weights[*member]);
          part.weights.push_back(results[*member]);
          part.gradients.push_back(gradients[*member]);
          part.states.push_back(&states.emplace_back(states_[*member]));
          size += weights[*member].numel();
        }
      }
      if (states.empty()) {
        break;
      }
      for (State& state : states) {
        for (auto& [key, tensor] : state.tensors) {
          tensor = tensor.clone();
        }
      }
      at::_foreach_copy_(part.weights, originals);
      part.gradients = at::_foreach_mul(part.gradients, factor);
      // Without members, it has Adam advance the copies of the counts.
      Group apart{.type = group.type, .weight_decay = group.weight_decay, .counts = group.counts};
      std::visit(
          [&](const auto& settings) { this->apply(settings, apart, part, lr * group.lr_scale); },
          group.settings);
    }
  }
}

bool Updater::takes_rate_as_tensor() const {
  return !std::holds_alternative<CustomOptimizer>(optimizer_) &&
         std::ranges::count(groups_, at::kDouble, &Group::type) == 0;
}

void Updater::make_state(std::span<const at::Tensor> weights,
                         std::span<const at::Tensor> gradients) {
  for_each_group(weights, gradients, [&](Group& group, Due& due) {
    if (is_adam()) {
      make_counts(group, due.weights.front().device());
    }
    for (const std::string& moment : moments_of(optimizer_)) {
      due.state(moment);
    }
  });
}

void Updater::step(std::span<const at::Tensor> weights, std::span<const at::Tensor> gradients,
                   const at::Tensor& lr) {
  for_each_group(weights, gradients, [&](Group& group, Due& due) {
    std::visit(
        [&]<class Settings>(const Settings& settings) {
          if constexpr (!std::is_same_v<Settings, CustomOptimizer>) {
            this->apply(settings, group, due, lr.mul(group.lr_scale));
          }
        },
        optimizer_);
  });
}

void Updater::export_state(TensorMap& into) const {
  for (const State& state : states_) {
    for (const auto& [key, tensor] : state.tensors) {
      if (tensor.defined()) {
        into[state.name + "." + key] = tensor;
      }
    }
    if (state.updates > 0) {
      into[state.name + "." + kUpdatesKey] = at::scalar_tensor(state.updates, at::kLong);
    }
  }
}

void Updater::check_state(const TensorMap& saved, std::span<const NamedTensor> parameters) const {
  const bool is_custom = std::holds_alternative<CustomOptimizer>(optimizer_);
  for (const auto& [name, weight] : parameters) {
    for (const auto& [key, tensor] : state_of(name, saved)) {
      const bool is_count = key == kUpdatesKey || (is_adam() && key == "step");
      // The fused kernels check no shapes.
      const bool fits = is_count ? tensor.dim() == 0
                                 : is_custom || (tensor.sizes() == weight.sizes() &&
                                                 tensor.scalar_type() == weight.scalar_type());
      if (!fits) {
        throw InvalidArgument(
            fmt::format("the optimizer's '{}' does not fit the weight '{}'", key, name));
      }
    }
  }
}

void Updater::forget_state() {
  for (Group& group : groups_) {
    group.counts.reset();
  }
  for (State& state : states_) {
    state = {state.name};
  }
}

void Updater::import_state(const TensorMap& saved, std::span<const at::Tensor> weights) {
  for (Group& group : groups_) {
    for (const std::size_t member : group.members) {
      State& state = states_[member];
      const at::Tensor& weight = weights[member];
      for (const auto& [key, tensor] : state_of(state.name, saved)) {
        if (key == kUpdatesKey) {
          state.updates = tensor.item<std::int64_t>();
        } else if (is_adam() && key == "step") {
          make_counts(group, weight.device());
          state.tensors.at(key).copy_(tensor);
        } else if (tensor.sizes() == weight.sizes()) {
          state.tensors[key] = at::empty_like(weight, tensor.scalar_type()).copy_(tensor);
        } else {
          state.tensors[key] =
              placed(tensor, weight.device(), /*channels_last=*/false, /*copy=*/true);
        }
      }
    }
  }
}

}  // namespace millrace
