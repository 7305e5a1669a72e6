#include "experiments/programs/timing/workload.h"

#include <millrace/error.h>
#include <millrace/exported.h>

#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "experiments/cli/console.h"
#include "experiments/data/formats/image_dataset.h"
#include "experiments/training/pipeline_options.h"
#include "runtime/model/layers.h"
#include "runtime/schedule/plans.h"
#include "runtime/util/tensors.h"

namespace millrace::experiments {
namespace {

models::Shape shape_of(const Config& config) {
  models::Shape shape{
      .height = config.resolution, .width = config.resolution, .classes = config.outputs};
  shape.depth = config.depth.value_or(shape.depth);
  shape.pool_every = config.pool_every.value_or(shape.pool_every);
  if (!config.dataset.empty() || !config.data.empty()) {
    const ImageDataset data = load_dataset(
        {.name = config.dataset, .path = config.data, .limits = {.test = 1}, .test_only = true});
    shape.channels = data.test.channels;
    shape.height = data.test.height;
    shape.width = data.test.width;
    shape.classes = data.classes;
  }
  const std::vector<std::int64_t>& given = config.input_shape;
  if (given.empty() || !is_built_in(config.model)) {
    return shape;
  }
  const bool tokens = models::takes_tokens(config.model);
  if (given.size() != (tokens ? 1 : 3)) {
    throw InvalidArgument(fmt::format("--input-shape for {} must be {}", config.model,
                                      tokens ? "a length" : "channels,height,width"));
  }
  shape.channels = given.front();
  shape.height = given[given.size() / 2];
  shape.width = given.back();
  return shape;
}

/// Undefined unless the model is an exported file.
at::Tensor example_input_of(const std::string& model) {
  if (!is_exported(model)) {
    return {};
  }
  const std::vector<at::Tensor> inputs = load_example_input(model);
  if (inputs.size() != 1 || inputs.front().dim() == 0) {
    throw InvalidArgument(
        fmt::format("{} must take one tensor, with a row for each sample", model));
  }
  return inputs.front();
}

std::vector<std::int64_t> input_sizes(const Config& config, const models::Shape& shape,
                                      const at::Tensor& example) {
  const bool tokens = models::takes_tokens(config.model);
  std::vector<std::int64_t> sizes = config.input_shape;
  const bool names_an_image =
      config.given.contains("--resolution") || !config.dataset.empty() || !config.data.empty();
  if (sizes.empty() && example.defined() && !names_an_image) {
    sizes = example.sizes().slice(1).vec();
  } else if (sizes.empty()) {
    sizes =
        tokens ? std::vector{shape.width} : std::vector{shape.channels, shape.height, shape.width};
  }
  sizes.insert(sizes.begin(), config.batch_size);
  constexpr double kMostNumbers = 1 << 29;
  if (std::accumulate(sizes.begin(), sizes.end(), 1.0, std::multiplies<double>()) > kMostNumbers) {
    throw InvalidArgument(
        fmt::format("an input of shape [{}] is too large; the limit is {:.0f} numbers",
                    fmt::join(sizes, ", "), kMostNumbers));
  }
  return sizes;
}

LossKind loss_for(const std::string& model) {
  if (models::is_classifier(model)) {
    return LossKind::cross_entropy;
  }
  return is_built_in(model) ? LossKind::distance_from_label : LossKind::whichever_fits;
}

}  // namespace

Workload::Workload(const Config& config)
    : config_(config), saved_plan_(read_plan(config)), shape_(shape_of(config)) {
  const at::ScalarType dtype = config.dtype == "float64" ? at::kDouble : at::kFloat;
  const at::Tensor example = example_input_of(config.model);
  const std::vector<std::int64_t> sizes = input_sizes(config, shape_, example);
  configure_libtorch(config);
  model_ = make_network({config.model, shape_, dtype, {loss_for(config.model)}, {}, config.seed});
  std::ranges::for_each(model_.warnings, print_warning);
  if (saved_plan_) {
    require_same_model(*saved_plan_, names_of(model_.layers), parameter_counts(model_.layers));
  }
  sample_.input = models::takes_tokens(config.model) ? at::randint(shape_.classes, sizes, at::kLong)
                                                     : at::randn(sizes, dtype);
  if (example.defined() && !example.is_floating_point()) {
    // Every vocabulary has the token 0.
    sample_.input = example.new_zeros(sizes);
  }
  sample_.target = fresh_target();
}

Value Workload::fresh_target() const {
  if (config_.mode == "infer") {
    return {};
  }
  const at::IntArrayRef sizes = sample_.input.tensor().sizes();
  return at::randint(shape_.classes,
                     models::takes_tokens(config_.model) ? sizes : sizes.slice(0, 1), at::kLong);
}

StepTimes Workload::time(Pipeline& pipeline, double seconds) const {
  constexpr int kTargets = 64;
  // The batches start on the stages' devices.
  const Plan& plan = pipeline.plan();
  const at::Tensor input = placed(sample_.input.tensor(), at::Device(plan.devices.front()),
                                  plan.channels_last && plan.devices.front() != "cpu",
                                  /*copy=*/false);
  // Another process gets its targets through the host.
  const at::Device last(
      process_count(config_) == 1
          ? plan.devices.at(plan.stage_of(static_cast<int>(plan.balance.size()) - 1))
          : "cpu");
  std::vector<Batch> batches;
  while (std::ssize(batches) < kTargets) {
    const Value target = fresh_target();
    batches.push_back({input, target.empty() ? target : Value(target.tensor().to(last))});
  }
  return time_steps(pipeline, batches, seconds);
}

Options Workload::options(std::optional<int> stages) const {
  Config config = config_;
  config.stages = stages ? stages : config.stages;
  if (is_built_in(config.model) && !models::is_classifier(config.model)) {
    config.lr = models::kTimingLearningRate;
  }
  Options options = pipeline_options(config, static_cast<int>(model_.layers.size()));
  options.loss = config.mode == "infer" ? Loss() : model_.loss();
  options.metric = {};
  if (saved_plan_) {
    options = following(*saved_plan_, options, config);
    options.devices = devices_under(*saved_plan_, options, process_count(config));
  }
  return options;
}

std::string Workload::describe() const {
  return fmt::format("model     {}, {} parameters, {}\ndata      random input of shape [{}], {}",
                     config_.model, model_.parameter_count, config_.dtype,
                     fmt::join(sample_.input.tensor().sizes(), ", "),
                     config_.mode == "infer" ? "inference" : "training with " + config_.optimizer);
}

}  // namespace millrace::experiments
