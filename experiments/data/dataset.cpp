#include "experiments/data/dataset.h"

#include <millrace/error.h>

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "experiments/cli/console.h"
#include "experiments/data/formats/download.h"
#include "experiments/data/formats/resize.h"
#include "runtime/util/crc32c.h"

namespace millrace::experiments {
namespace {

template <class Number>
std::span<const Number> numbers_of(const at::Tensor& contiguous) {
  return {static_cast<const Number*>(contiguous.const_data_ptr()),
          contiguous.nbytes() / sizeof(Number)};
}

Images as_images(const TensorBatch& batch) {
  const auto pixels = numbers_of<std::uint8_t>(batch.inputs);
  const auto labels = numbers_of<std::int64_t>(batch.targets);
  return {.channels = batch.inputs.size(1),
          .height = batch.inputs.size(2),
          .width = batch.inputs.size(3),
          .pixels = {pixels.begin(), pixels.end()},
          .labels = {labels.begin(), labels.end()}};
}

/// Images as NumPy, Keras and Pillow keep them become [samples, channels, height, width].
at::Tensor with_channels_first(const at::Tensor& images) {
  const auto could_be_channels = [&](int dim) {
    return images.size(dim) == 1 || images.size(dim) == 3 || images.size(dim) == 4;
  };
  return images.dim() == 4 && could_be_channels(3) && !could_be_channels(1)
             ? images.permute({0, 3, 1, 2}).contiguous()
             : images;
}

template <class Number>
std::uint32_t add_to_checksum(std::span<const Number> numbers, std::uint32_t so_far) {
  const void* bytes = numbers.data();
  return crc32c({static_cast<const char*>(bytes), numbers.size_bytes()}, so_far);
}

}  // namespace

Dataset::Dataset(const Config& config, Use use, const DataExpectations& expected) {
  const bool tests = use == Use::testing;
  const bool test_only = tests && !config.normalize;
  if (config.download) {
    download_dataset(config.dataset, config.data, config.mirror, DownloadDisplay(), test_only);
  }
  DataRequest request{
      .name = config.dataset,
      .path = config.data,
      .limits = {.train = test_only ? std::nullopt : config.samples, .test = config.test_samples},
      .resolution = config.resize_to(),
      .test_only = test_only,
      .is_final_test = tests,
      .predicts = !config.predictions.empty(),
      .class_names = tests ? expected.class_names : std::vector<std::string>(),
      .held_out_from = expected.held_out_from};
  if (config.dataset == "tensors" ||
      (config.dataset.empty() && !config.data.empty() && holds_tensors(config.data))) {
    load_tensors(request, config);
  } else {
    resolution_ = request.resolution =
        request.resolution ? request.resolution : expected.resolution;
    images_ = load_dataset(request);
    if (name() == "folder" && images_.test.height == images_.test.width) {
      resolution_ = images_.test.width;
    }
    has_ignored_labels_ = images_.test.labels.front() == kNoLabel;
  }
  std::ranges::for_each(images_.notes, print_notice);

  // Tensors and unlabelled images need not show all the classes that there are.
  if (tests && (name() == "tensors" ? classes() > 0 : classes() == 0)) {
    images_.classes = std::max(classes(), expected.classes.value_or(1));
  }
  if (tests && name() != "folder") {
    images_.class_names = expected.class_names;
  }
  if (expected.channels && images(Split::test) != nullptr) {
    formats::set_channels(images_.train, *expected.channels);
    formats::set_channels(images_.test, *expected.channels);
  }
  if (config.augment && images(Split::train) == nullptr) {
    throw InvalidArgument(
        "--augment needs images, which as tensors are uint8 of [samples, channels, height, width]");
  }
}

void Dataset::load_tensors(const DataRequest& request, const Config& config) {
  if (request.path.empty()) {
    throw InvalidArgument("--dataset tensors is not built in; give its file or folder with --data");
  }
  if (request.resolution) {
    throw InvalidArgument("--resolution does not apply to --dataset tensors; leave it out");
  }
  tensors_ = read_tensors(request, config.loss);
  images_ = {.name = "tensors",
             .classes = tensors_.classes,
             .notes = tensors_.notes,
             .validates = tensors_.validates};
  const bool takes_images = std::ranges::count(models::image_model_names(), config.model) > 0;
  const bool are_bytes = tensors_.test.inputs.scalar_type() == at::kByte;
  for (auto* const split : {&tensors_.train, &tensors_.test}) {
    auto& [inputs, targets] = *split;
    inputs = takes_images && inputs.dim() == 3 ? inputs.unsqueeze(1) : inputs;
    inputs = takes_images || are_bytes ? with_channels_first(inputs) : inputs;
    has_ignored_labels_ |= !targets.is_floating_point() && targets.eq(kNoLabel).any().item<bool>();
  }
  if (are_bytes && tensors_.test.inputs.dim() == 4 && tensors_.test.targets.dim() == 1) {
    images_.train = as_images(std::exchange(tensors_.train, {}));
    images_.test = as_images(std::exchange(tensors_.test, {}));
  } else if (are_bytes && takes_images) {
    tensors_.train.inputs = tensors_.train.inputs.div(255);
    tensors_.test.inputs = tensors_.test.inputs.div(255);
  }
}

std::string Dataset::test_name(std::int64_t sample) const {
  if (!images_.test_names.empty()) {
    return images_.test_names[sample];
  }
  return fmt::to_string(tensors_.test_rows.empty() ? sample : tensors_.test_rows[sample]);
}

std::optional<std::int64_t> Dataset::nonfinite_test_sample(at::ScalarType dtype) const {
  for (const at::Tensor& tensor : {tensors_.test.inputs, tensors_.test.targets}) {
    if (tensor.defined() && tensor.is_floating_point()) {
      const at::Tensor bad =
          tensor.to(dtype).isfinite().logical_not_().view({tensor.size(0), -1}).any(1).nonzero();
      if (bad.numel() > 0) {
        return bad[0].item<std::int64_t>();
      }
    }
  }
  return std::nullopt;
}

std::int64_t Dataset::size(Split split) const {
  return images(split) != nullptr ? images(split)->size() : tensors(split).inputs.size(0);
}

const Images* Dataset::images(Split split) const {
  if (tensors_.test.inputs.defined()) {
    return nullptr;
  }
  return split == Split::train ? &images_.train : &images_.test;
}

models::Shape Dataset::shape_for(const std::string& model) const {
  if (std::ranges::count(models::names(), model) == 0) {
    return {};
  }
  const auto refuse = [&](std::string_view cause) {
    return InvalidArgument(fmt::format("--model {} {}; give another model", model, cause));
  };
  if (!models::is_classifier(model)) {
    throw refuse("is only for timing");
  }
  const at::Tensor& inputs = tensors_.test.inputs;
  if (models::takes_tokens(model)) {
    if (!inputs.defined() || inputs.scalar_type() != at::kLong || inputs.dim() != 2 ||
        classes() == 0) {
      throw refuse("reads tokens, which the data must have as int64 tensors of [samples, length]");
    }
    models::Shape shape{.width = inputs.size(1), .classes = classes()};
    for (const at::Tensor& tokens : {tensors_.train.inputs, inputs}) {
      if (tokens.numel() > 0) {
        shape.classes = std::max(shape.classes, tokens.max().item<std::int64_t>() + 1);
      }
    }
    return shape;
  }
  if (const Images* test = images(Split::test)) {
    return {.channels = test->channels,
            .height = test->height,
            .width = test->width,
            .classes = classes()};
  }
  if (inputs.dim() != 4 || classes() == 0 ||
      tensors_.test.targets.dim() > (tensors_.test.targets.is_floating_point() ? 2 : 1)) {
    throw refuse("classifies images, but the data are other tensors, which need a model file");
  }
  return {.channels = inputs.size(1),
          .height = inputs.size(2),
          .width = inputs.size(3),
          .classes = classes()};
}

std::int64_t Dataset::channels() const {
  if (const Images* test = images(Split::test)) {
    return test->channels;
  }
  const at::Tensor& inputs = tensors_.test.inputs;
  if (!inputs.is_floating_point() || inputs.dim() < 2) {
    throw InvalidArgument(
        "only images, and real inputs of [samples, channels, ...], can be normalised");
  }
  return inputs.size(1);
}

Normalization Dataset::measure_normalization() const {
  if (const Images* train = images(Split::train)) {
    return experiments::measure_normalization(*train);
  }
  static_cast<void>(channels());
  return experiments::measure_normalization(tensors_.train.inputs);
}

std::uint32_t Dataset::checksum() const {
  std::uint32_t sum = 0;
  for (const Split split : {Split::train, Split::test}) {
    if (const Images* all = images(split)) {
      sum = add_to_checksum(std::span(all->pixels), add_to_checksum(std::span(all->labels), sum));
      sum = add_to_checksum(std::span(all->deep_pixels), sum);
    } else {
      sum = add_to_checksum(numbers_of<char>(tensors(split).inputs),
                            add_to_checksum(numbers_of<char>(tensors(split).targets), sum));
    }
  }
  return sum;
}

TensorBatch Dataset::gather(Split split, std::span<const std::int64_t> samples,
                            const Preprocessing& preprocessing, std::span<const Crop> crops) const {
  return images(split) != nullptr
             ? experiments::gather(*images(split), samples, preprocessing, crops)
             : experiments::gather(tensors(split), samples, preprocessing);
}

}  // namespace millrace::experiments
