#include "experiments/training/task.h"

#include <millrace/error.h>

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "experiments/cli/console.h"
#include "experiments/training/initial_weights.h"
#include "experiments/training/weights_metadata.h"

namespace millrace::experiments {

Task::Task(const Config& config, bool test_only)
    : Task(config, test_only,
           config.init.empty() ? io::TensorFile() : io::read_safetensors(config.init)) {}

Task::Task(const Config& config, bool test_only, const io::TensorFile& init)
    : config_(config),
      data_(config, test_only, stored_resolution(init.metadata)),
      preprocessing_{.dtype = config.dtype == "float64" ? at::kDouble : at::kFloat} {
  configure_libtorch(config);
  const Model model = fresh_model();
  parameter_count_ = model.parameter_count;
  std::ranges::for_each(model.warnings, print_warning);
  if (const std::optional<std::string> mismatch = class_mismatch(init.metadata, data_)) {
    if (test_only) {
      throw InvalidArgument(fmt::format("{}; give --data the classes of the training", *mismatch));
    }
    print_warning(*mismatch);
  }
  if (has_normalization(init.metadata)) {
    preprocessing_.normalization = normalization_from(init.metadata, data_.channels());
  }
  if (!config.init.empty()) {
    initial_weights_ =
        select_weights(config.init.string(), init.tensors, model.state, config.init_partial);
  }
  if (config.normalize && !preprocessing_.normalization) {
    preprocessing_.normalization = data_.measure_normalization();
  }
}

Model Task::fresh_model() const {
  Model model =
      make_model({config_.model, data_.shape_for(config_.model), preprocessing_.dtype,
                  data_.classes() > 0 ? LossKind::cross_entropy : LossKind::squared_error},
                 config_.seed);
  for (const auto& [name, tensor] : initial_weights_) {
    model.state.at(name).detach().copy_(tensor);
  }
  return model;
}

Batch Task::rows(Split split, std::int64_t first, std::int64_t count) const {
  std::vector<std::int64_t> samples(std::min(count, data_.size(split) - first));
  std::iota(samples.begin(), samples.end(), first);
  const Examples examples = data_.gather(split, samples, preprocessing_);
  return {.input = examples.inputs, .target = examples.targets};
}

Metadata Task::metadata() const { return weights_metadata(config_, data_, preprocessing_); }

std::string Task::describe() const {
  const std::int64_t training = data_.size(Split::train);
  return fmt::format(
      "model     {}, {} parameters, {}{}\n"
      "data      {}, {}{} test {}{}{}",
      config_.model, parameter_count_, config_.dtype,
      config_.init.empty() ? "" : ", from " + config_.init.string(), data_.title(),
      training > 0 ? fmt::format("{} training and ", training) : "", data_.size(Split::test),
      data_.images(Split::test) != nullptr ? "images" : "samples",
      preprocessing_.normalization ? ", normalised" : "", config_.augment ? ", augmented" : "");
}

}  // namespace millrace::experiments
