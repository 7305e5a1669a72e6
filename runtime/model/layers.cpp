#include "runtime/model/layers.h"

#include <millrace/error.h>

#include <fmt/format.h>

#include <algorithm>

#include "runtime/model/deferred.h"

namespace millrace {

Model::Model(std::vector<Layer> layers) : layers_(std::move(layers)) {
  if (layers_.empty()) {
    throw InvalidArgument("the model has no layers");
  }
  for (const Layer& layer : layers_) {
    if (!layer.forward || std::ranges::count(layer.modes, nullptr) > 0) {
      throw InvalidArgument(fmt::format("the layer '{}' has {}", layer.name,
                                        layer.forward ? "a null mode" : "no forward function"));
    }
  }
  std::map<std::string_view, at::Tensor> by_name;
  for_each_tensor(layers_, [&](const NamedTensor& named) {
    if (!named.tensor.defined()) {
      throw InvalidArgument(fmt::format("the model's tensor '{}' is undefined", named.name));
    }
    if (!by_name.emplace(named.name, named.tensor).first->second.is_same(named.tensor)) {
      throw InvalidArgument(fmt::format(
          "the model has two tensors named '{}'; put its layer's name before each", named.name));
    }
  });
  const std::vector<Deferred> deferred = deferred_in(layers_);
  for_each_tensor(layers_, [&](const NamedTensor& named) {
    const auto is_it = [&](const Deferred& each) { return each.tensor.is_same(named.tensor); };
    if (is_placeholder(named.tensor) && std::ranges::none_of(deferred, is_it)) {
      throw InvalidArgument(fmt::format(
          "'{}' is a placeholder, so it must be a parameter and have a source", named.name));
    }
  });
}

std::vector<std::string> layer_names(const Model& model) { return names_of(model.layers()); }

std::vector<std::string> names_of(std::span<const Layer> layers) {
  std::vector<std::string> names;
  for (const Layer& layer : layers) {
    names.push_back(layer.name);
  }
  return names;
}

std::vector<std::int64_t> parameter_counts(std::span<const Layer> layers) {
  std::vector<std::int64_t> counts;
  for (const Layer& layer : layers) {
    std::int64_t& count = counts.emplace_back();
    for (const auto& [name, parameter] : layer.parameters) {
      count += parameter.numel();
    }
  }
  return counts;
}

bool share_a_mode(const std::vector<std::span<const Layer>>& groups) {
  std::map<const TrainingMode*, std::size_t> group_of;
  for (std::size_t group = 0; group < groups.size(); ++group) {
    for (const Layer& layer : groups[group]) {
      for (const auto& mode : layer.modes) {
        if (group_of.emplace(mode.get(), group).first->second != group) {
          return true;
        }
      }
    }
  }
  return false;
}

Modes::Modes(std::span<const Layer> layers) {
  for (const Layer& layer : layers) {
    for (const auto& mode : layer.modes) {
      training_.emplace_back(mode, mode->is_training());
    }
  }
}

std::vector<bool> Modes::flags() const {
  std::vector<bool> flags;
  for (const auto& [mode, training] : training_) {
    flags.push_back(training);
  }
  return flags;
}

void Modes::impose(const std::vector<bool>& flags) {
  if (flags.size() != training_.size()) {
    throw InvalidArgument("the ranks' models do not have the same submodules");
  }
  for (std::size_t i = 0; i < flags.size(); ++i) {
    training_[i].second = flags[i];
  }
  evaluating_ = true;
  set_evaluating(false);
}

void Modes::set_evaluating(bool evaluating) {
  if (std::exchange(evaluating_, evaluating) == evaluating) {
    return;
  }
  for (const auto& [mode, training] : training_) {
    if (const bool wanted = training && !evaluating; mode->is_training() != wanted) {
      mode->train(wanted);
    }
  }
}

}  // namespace millrace
