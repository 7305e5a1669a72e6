#include "experiments/training/weights.h"

#include <millrace/error.h>

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "experiments/cli/console.h"
#include "experiments/results/summary.h"
#include "runtime/model/weights.h"

namespace millrace::experiments {
namespace {

constexpr const char* kResolutionKey = "resolution";
constexpr const char* kClassesKey = "classes";
constexpr const char* kHeldOutKey = "held_out_from";
constexpr const char* kLossKey = "loss";
constexpr const char* kSmoothingKey = "label_smoothing";

std::string class_list(const Dataset& data) {
  return Json(data.class_names())
      .dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

Json parse_entry(const std::string& text) {
  return Json::parse(text, nullptr, /*allow_exceptions=*/false);
}

/// Adds the model's own values for buffers that the weights lack. A TorchScript file does not mark
/// which buffers `state_dict()` leaves out.
void add_nonpersistent_buffers(NamedTensors& weights, const Network& model) {
  std::vector<std::string> added;
  for (const Layer& layer : model.layers) {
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

Metadata weights_metadata(const Config& config, const Dataset& data,
                          const Preprocessing& preprocessing) {
  Metadata metadata{{"format", "pt"},
                    {"format_version", "1"},
                    {"model", config.model},
                    {"dataset", data.title()}};
  if (preprocessing.normalization) {
    metadata.merge(to_metadata(*preprocessing.normalization));
  }
  if (const std::optional<std::int64_t> side = data.resolution()) {
    metadata[kResolutionKey] = fmt::to_string(*side);
  }
  if (!data.class_names().empty()) {
    metadata[kClassesKey] = class_list(data);
  }
  if (!data.held_out_from().empty()) {
    metadata[kHeldOutKey] = data.held_out_from();
  }
  if (!config.loss.empty() || data.classes() == 0) {
    metadata[kLossKey] = config.loss.empty() ? "mse" : config.loss;
  }
  if (config.label_smoothing > 0) {
    metadata[kSmoothingKey] = fmt::to_string(config.label_smoothing);
  }
  return metadata;
}

bool is_from_a_run(const Metadata& stored) {
  return stored.contains("format_version") && stored.contains("model") &&
         stored.contains("dataset");
}

DataExpectations stored_expectations(const Metadata& stored) {
  DataExpectations expected;
  if (!is_from_a_run(stored)) {
    return expected;
  }
  if (stored.contains(kResolutionKey)) {
    const Json side = parse_entry(stored.at(kResolutionKey));
    if (!side.is_number_integer() || side.get<std::int64_t>() < 1) {
      throw InvalidArgument(fmt::format(
          "the weights' metadata '{}' must be a positive whole number", kResolutionKey));
    }
    expected.resolution = side.get<std::int64_t>();
  }
  const Json names = stored.contains(kClassesKey) ? parse_entry(stored.at(kClassesKey)) : Json();
  if (names.is_array() && std::all_of(names.begin(), names.end(), std::mem_fn(&Json::is_string))) {
    names.get_to(expected.class_names);
  }
  expected.held_out_from = stored.contains(kHeldOutKey) ? stored.at(kHeldOutKey) : "";
  return expected;
}

Config with_stored_loss(Config config, const Metadata& stored) {
  if (!is_from_a_run(stored) || config.given.contains("--loss") ||
      config.given.contains("--label-smoothing")) {
    return config;
  }
  config.loss = stored.contains(kLossKey) ? stored.at(kLossKey) : "";
  const Json smoothing =
      parse_entry(stored.contains(kSmoothingKey) ? stored.at(kSmoothingKey) : "0");
  if (!smoothing.is_number() || smoothing < 0 || smoothing >= 1) {
    throw InvalidArgument(
        fmt::format("the weights' metadata '{}' must be a number from 0 to 1", kSmoothingKey));
  }
  config.label_smoothing = smoothing;
  return config;
}

std::optional<std::string> class_mismatch(const Metadata& stored, const Dataset& data) {
  if (!is_from_a_run(stored) || !stored.contains(kClassesKey) || data.class_names().empty()) {
    return std::nullopt;
  }
  const Json then = parse_entry(stored.at(kClassesKey));
  const Json now = parse_entry(class_list(data));
  if (!then.is_array() || then == now) {
    return std::nullopt;
  }
  const auto [theirs, ours] = std::mismatch(then.begin(), then.end(), now.begin(), now.end());
  return fmt::format("class {} of the weights is {}, but that of the data is {}",
                     theirs - then.begin(), theirs == then.end() ? "absent" : theirs->dump(),
                     ours == now.end() ? "absent" : ours->dump());
}

DataExpectations expectations_of(const Config& config, const TensorFile& init) {
  DataExpectations expected = stored_expectations(init.metadata);
  const bool is_ours = is_built_in(config.model);
  if (is_ours && (init.tensors.empty() || !models::is_classifier(config.model))) {
    return expected;
  }
  const Network model = make_network({.name = config.model});
  std::vector<std::string> names;
  for (const Layer& layer : model.layers) {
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

std::map<std::string, TensorSource> select_weights(const Config& config, Use use,
                                                   const WeightFiles& init, const Network& model) {
  const std::string path = config.init.string();
  const NamedTensors& file = init.described().tensors;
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
  if (!is_built_in(config.model) && !is_exported(config.model)) {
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
  std::map<std::string, TensorSource> sources;
  for (const auto& [name, tensor] : match.usable) {
    sources[name] = init.source_of(tensor);
    if (sources[name]().isnan().any().item<bool>()) {
      throw InvalidArgument(fmt::format(
          "--init {} has NaN in '{}'; give weights from before they diverged", path, name));
    }
  }
  if (!match.mismatches.empty()) {
    print_notice(fmt::format("Loading {} of the model's {} tensors from {}: {}.",
                             match.usable.size(), model.state.size(), path,
                             first_few(match.mismatches)));
  }
  return sources;
}

}  // namespace millrace::experiments
