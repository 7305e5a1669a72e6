#include "experiments/training/task.h"

#include <millrace/error.h>

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "experiments/cli/console.h"
#include "experiments/training/weights.h"
#include "runtime/util/safetensors.h"

namespace millrace::experiments {
namespace {

LossSpec loss_for(const Config& config, const Dataset& data) {
  if (config.loss != "mse" && data.classes() > 0) {
    return {LossKind::cross_entropy, config.label_smoothing, data.has_ignored_labels()};
  }
  if (config.label_smoothing > 0) {
    throw InvalidArgument("--label-smoothing needs classes, but the targets are values to predict");
  }
  if (data.has_ignored_labels() && config.predictions.empty()) {
    throw InvalidArgument(
        fmt::format("--loss mse cannot ignore the targets of {}; cross-entropy does", kNoLabel));
  }
  return data.has_ignored_labels() ? LossSpec{.has_ignored_labels = true}
                                   : LossSpec{LossKind::squared_error};
}

Normalization given_normalization(const Config& config, const Dataset& data) {
  const auto for_each_channel = [&](const char* flag, const std::vector<double>& given) {
    if (given.size() != 1 && std::ssize(given) != data.channels()) {
      throw InvalidArgument(fmt::format("{} has {} numbers, but the data has {} channel(s)", flag,
                                        given.size(), data.channels()));
    }
    if (data.images(Split::test) != nullptr && std::ranges::max(given) > 1) {
      throw InvalidArgument(
          fmt::format("{} is for pixels from 0 to 1; divide its numbers by 255", flag));
    }
    return given.size() == 1 ? std::vector(data.channels(), given.front()) : given;
  };
  return {for_each_channel("--mean", config.mean), for_each_channel("--std", config.stddev)};
}

}  // namespace

Task::Task(const Config& config, Use use)
    : Task(config, use, config.init.empty() ? WeightFiles() : WeightFiles(config.init)) {}

Task::Task(const Config& config, Use use, const WeightFiles& init)
    : config_(config),
      data_(config, use, expectations_of(config, init.described())),
      preprocessing_{.dtype = config.dtype == "float64" ? at::kDouble : at::kFloat},
      loss_(loss_for(config, data_)) {
  configure_libtorch(config);
  const Network model = fresh_network();
  parameter_count_ = model.parameter_count;
  frozen_count_ = model.frozen_count;
  std::ranges::for_each(model.warnings, print_warning);
  if (const std::optional<std::string> mismatch =
          class_mismatch(init.described().metadata, data_)) {
    print_warning(*mismatch);
  }
  if (!config.mean.empty()) {
    preprocessing_.normalization = given_normalization(config, data_);
  } else if (has_normalization(init.described().metadata)) {
    preprocessing_.normalization = normalization_from(init.described().metadata, data_.channels());
  }
  if (!config.init.empty()) {
    initial_weights_ = select_weights(config, use, init, model);
  }
  if (config.normalize && !preprocessing_.normalization) {
    preprocessing_.normalization = data_.measure_normalization();
  }
}

Network Task::fresh_network() const {
  Network model = make_network({config_.model, data_.shape_for(config_.model), preprocessing_.dtype,
                                loss_, config_.freeze, config_.seed, !initial_weights_.empty()});
  for (const auto& [name, source] : initial_weights_) {
    model.start_from(name, source);
  }
  return model;
}

Batch Task::rows(Split split, std::int64_t first, std::int64_t count) const {
  std::vector<std::int64_t> samples(std::min(count, data_.size(split) - first));
  std::iota(samples.begin(), samples.end(), first);
  const TensorBatch batch = data_.gather(split, samples, preprocessing_);
  return {.input = batch.inputs, .target = batch.targets};
}

Metadata Task::metadata() const { return weights_metadata(config_, data_, preprocessing_); }

std::string Task::describe() const {
  const std::int64_t training = data_.size(Split::train);
  return fmt::format(
      "model     {}, {} parameters{}, {}{}\n"
      "data      {}, {}{} {} {}{}{}\n"
      "loss      {}{}",
      config_.model, parameter_count_,
      frozen_count_ > 0 ? fmt::format(" ({} frozen)", frozen_count_) : "", config_.dtype,
      config_.init.empty() ? "" : ", from " + config_.init.string(), data_.title(),
      training > 0 ? fmt::format("{} training and ", training) : "", data_.size(Split::test),
      data_.validates() ? "validation" : "test",
      data_.images(Split::test) != nullptr ? "images" : "samples",
      preprocessing_.normalization ? ", normalised" : "", config_.augment ? ", augmented" : "",
      name_of(loss_.kind),
      loss_.label_smoothing > 0 ? fmt::format(", label smoothing {}", loss_.label_smoothing) : "");
}

}  // namespace millrace::experiments
