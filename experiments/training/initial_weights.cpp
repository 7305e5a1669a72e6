#include "experiments/training/initial_weights.h"

#include <millrace/error.h>

#include <fmt/format.h>

#include <utility>

#include "experiments/cli/console.h"
#include "experiments/training/weights_metadata.h"
#include "runtime/model/weights.h"

namespace millrace::experiments {
namespace {

/// A TorchScript file lists the buffers that `state_dict()` leaves out as it does all others.
void add_nonpersistent_buffers(NamedTensors& weights, const Model& model) {
  std::vector<std::string> added;
  for (const Layer& layer : flatten(*model.net)) {
    for (const auto& [name, buffer] : layer.buffers) {
      const bool is_a_norms = name.ends_with("running_mean") || name.ends_with("running_var") ||
                              name.ends_with("num_batches_tracked");
      const bool is_there = std::ranges::any_of(model.state, [&](const auto& each) {
        return each.second.is_same(buffer) && weights.contains(each.first);
      });
      if (!is_a_norms && !is_there) {
        weights.emplace(added.emplace_back(name), buffer);
      }
    }
  }
  if (!added.empty()) {
    print_notice(fmt::format("The weights lack the buffer {}, which stays as the model has it.",
                             first_few(added)));
  }
}

}  // namespace

WeightsExpect expectations_of(const Config& config, const TensorFile& init) {
  WeightsExpect expected = stored_expectations(init.metadata);
  const bool is_ours = is_built_in(config.model);
  if (is_ours && (init.tensors.empty() || !models::is_classifier(config.model))) {
    return expected;
  }
  const Model model = make_model({.name = config.model}, config.seed);
  std::vector<std::string> names;
  for (const Layer& layer : flatten(*model.net)) {
    std::ranges::transform(layer.parameters, std::back_inserter(names), &NamedTensor::name);
  }
  if (names.empty()) {
    return expected;
  }
  // A built-in model takes any shape, so only the file can say.
  NamedTensors weights = is_ours ? unwrapped(init.tensors, model.state) : model.state;
  const at::Tensor first = weights[names.front()];
  const at::Tensor last =
      weights[models::takes_tokens(config.model) ? names.front() : names.back()];
  // Colour is given up only if the weights could not be loaded otherwise.
  if (first.defined() && first.dim() == 4 &&
      (first.size(1) == 3 || (is_ours && !config.init_partial))) {
    expected.channels = first.size(1);
  }
  if (is_ours && last.defined() && last.dim() > 0) {
    expected.classes = last.size(0);
  }
  return expected;
}

NamedTensors select_weights(const Config& config, Use use, const NamedTensors& file,
                            const Model& model) {
  const std::string path = config.init.string();
  NamedTensors weights = unwrapped(file, model.state);
  if (weights.size() < file.size()) {
    print_notice(fmt::format("{} tensors of {} lie outside the model, and are left out.",
                             file.size() - weights.size(), path));
  }
  WeightMatch match = match_weights(weights, model.state);
  if (match.usable.empty()) {
    throw InvalidArgument(fmt::format(
        "--init {} has no tensor of this model: {}; give the --model that it was saved from", path,
        first_few(match.mismatches)));
  }
  if (!is_built_in(config.model)) {
    add_nonpersistent_buffers(weights, model);
    match = match_weights(weights, model.state);
  }
  if (!match.mismatches.empty() && !config.init_partial) {
    throw InvalidArgument(fmt::format(
        "--init {} does not fit the model: {}; give the --model {}", path,
        first_few(match.mismatches),
        use == Use::testing ? "and the kind of data that it was trained on"
                            : "that it was saved from, or --init-partial to load what fits"));
  }
  for (const auto& [name, tensor] : match.usable) {
    if (tensor.isnan().any().item<bool>()) {
      throw InvalidArgument(fmt::format(
          "--init {} has NaN in '{}'; give weights from before they diverged", path, name));
    }
  }
  if (!match.mismatches.empty()) {
    print_notice(fmt::format("Loading {} of the model's {} tensors from {}: {}.",
                             match.usable.size(), model.state.size(), path,
                             first_few(match.mismatches)));
  }
  return std::move(match.usable);
}

}  // namespace millrace::experiments
