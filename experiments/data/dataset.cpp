#include "experiments/data/dataset.h"

#include <millrace/error.h>

#include <ATen/ops/empty.h>
#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "experiments/cli/console.h"
#include "experiments/data/formats/download.h"
#include "experiments/data/formats/resize.h"
#include "runtime/device/backend.h"
#include "runtime/util/crc32c.h"
#include "runtime/util/safetensors.h"

namespace millrace::experiments {
namespace {

template <class Number>
std::span<const Number> numbers_of(const at::Tensor& contiguous) {
  return {static_cast<const Number*>(contiguous.const_data_ptr()),
          contiguous.nbytes() / sizeof(Number)};
}

Images as_images(const TensorSplit& split, std::int64_t cache_bytes) {
  const at::Tensor& example = split.inputs.example();
  const Images blank{example.size(1), example.size(2), example.size(3)};
  Images images = blank;
  split.targets.for_each_block([&](const at::Tensor& labels) {
    std::ranges::copy(numbers_of<std::int64_t>(labels), std::back_inserter(images.labels));
  });
  images.fetch = [split, blank](std::span<const std::int64_t> samples) {
    Images some = blank;
    std::ranges::copy(numbers_of<std::uint8_t>(split.inputs.read(samples)),
                      std::back_inserter(some.pixels));
    std::ranges::copy(numbers_of<std::int64_t>(split.targets.read(samples)),
                      std::back_inserter(some.labels));
    return some;
  };
  images.keep_within(cache_bytes);
  return images;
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

std::uint32_t checksum_of(const Images& images, std::uint32_t sum) {
  // Decoding more would hold up every start for too long, so a sample stands for it.
  constexpr std::int64_t kMostValues = std::int64_t{8} << 30;
  constexpr std::int64_t kSample = 1000;
  const auto add = [&](const Images& some) {
    sum =
        add_to_checksum(std::span(some.deep_pixels), add_to_checksum(std::span(some.pixels), sum));
  };
  sum = add_to_checksum(std::span(images.labels), sum);
  if (images.size() <= kMostValues / (images.channels * images.height * images.width)) {
    images.for_each_block(add);
    return sum;
  }
  for (std::int64_t i = 0; i < kSample; ++i) {
    const std::int64_t sample = i * images.size() / kSample;
    add(images.select({&sample, 1}));
  }
  return sum;
}

/// Otherwise the kernel would end the process before the planner could refuse the batch.
void require_room_for_a_batch(const Images& images, std::int64_t batch_size) {
  const std::int64_t rows = std::min(batch_size, images.size());
  const std::int64_t bytes = rows * images.channels * images.height * images.width * 4;
  if (bytes > system_backend().inspect(at::kCPU).memory / 8) {
    throw InvalidArgument(fmt::format(
        "a batch of {} images of {}x{} takes {} MiB, too much of this host's memory; lower "
        "--resolution or --batch-size",
        rows, images.width, images.height, bytes >> 20));
  }
}

}  // namespace

Dataset::Dataset(const Config& config, Use use, const DataExpectations& expected) {
  const bool tests = use == Use::testing;
  const bool test_only = tests && !config.normalize;
  if (config.download && use != Use::sharing) {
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
      .held_out_from = expected.held_out_from,
      .cache_bytes = config.data_cache.value_or(kDefaultCacheBytes)};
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
  if (use != Use::sharing) {
    std::ranges::for_each(images_.notes, print_notice);
  }
  require_room_for_a_batch(tests ? images_.test : images_.train, config.batch_size);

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
  const bool are_bytes = tensors_.test.inputs.example().scalar_type() == at::kByte;
  for (auto* const split : {&tensors_.train, &tensors_.test}) {
    auto& [inputs, targets] = *split;
    inputs = inputs.converted([=](const at::Tensor& rows) {
      const at::Tensor images = takes_images && rows.dim() == 3 ? rows.unsqueeze(1) : rows;
      return takes_images || are_bytes ? with_channels_first(images) : images;
    });
    has_ignored_labels_ |= !targets.example().is_floating_point() &&
                           targets.any([](const auto& rows) { return rows.eq(kNoLabel); });
  }
  const auto& [inputs, targets] = tensors_.test;
  if (are_bytes && inputs.example().dim() == 4 && targets.example().dim() == 1) {
    images_.train = as_images(std::exchange(tensors_.train, {}), request.cache_bytes);
    images_.test = as_images(std::exchange(tensors_.test, {}), request.cache_bytes);
  } else if (are_bytes && takes_images) {
    for (auto* const split : {&tensors_.train, &tensors_.test}) {
      split->inputs = split->inputs.converted([](const auto& rows) { return rows.div(255); });
    }
  }
}

std::string Dataset::test_name(std::int64_t sample) const {
  if (!images_.test_names.empty()) {
    return images_.test_names[sample];
  }
  return fmt::to_string(tensors_.test_rows.empty() ? sample : tensors_.test_rows[sample]);
}

std::optional<std::int64_t> Dataset::nonfinite_test_sample(at::ScalarType dtype) const {
  std::optional<std::int64_t> found;
  for (const TensorRows* rows : {&tensors_.test.inputs, &tensors_.test.targets}) {
    std::int64_t first = 0;
    rows->for_each_block([&](const at::Tensor& block) {
      if (!found && block.is_floating_point()) {
        const at::Tensor bad =
            block.to(dtype).isfinite().logical_not_().view({block.size(0), -1}).any(1).nonzero();
        found = bad.numel() > 0 ? first + bad[0].item<std::int64_t>() : found;
      }
      first += block.size(0);
    });
  }
  return found;
}

std::int64_t Dataset::size(Split split) const {
  return images(split) != nullptr ? images(split)->size() : tensors(split).inputs.size();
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
  const at::Tensor& inputs = tensors_.test.inputs.example();
  if (models::takes_tokens(model)) {
    if (!inputs.defined() || inputs.scalar_type() != at::kLong || inputs.dim() != 2 ||
        classes() == 0) {
      throw refuse("reads tokens, which the data must have as int64 tensors of [samples, length]");
    }
    const std::int64_t last_token =
        std::max(tensors_.train.inputs.max(), tensors_.test.inputs.max());
    return {.width = inputs.size(1), .classes = std::max(classes(), last_token + 1)};
  }
  if (const Images* test = images(Split::test)) {
    return {.channels = test->channels,
            .height = test->height,
            .width = test->width,
            .classes = classes()};
  }
  const at::Tensor& targets = tensors_.test.targets.example();
  if (inputs.dim() != 4 || classes() == 0 ||
      targets.dim() > (targets.is_floating_point() ? 2 : 1)) {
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
  const at::Tensor& inputs = tensors_.test.inputs.example();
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
  if (checksum_) {
    return *checksum_;
  }
  std::uint32_t sum = 0;
  const auto add = [&](const at::Tensor& block) { sum = crc32c(bytes_in(block), sum); };
  for (const Split split : {Split::train, Split::test}) {
    if (const Images* all = images(split)) {
      sum = checksum_of(*all, sum);
    } else {
      tensors(split).targets.for_each_block(add);
      tensors(split).inputs.for_each_block(add);
    }
  }
  return checksum_.emplace(sum);
}

at::Tensor Dataset::training_targets(std::span<const std::int64_t> samples,
                                     at::ScalarType dtype) const {
  if (images(Split::train) == nullptr) {
    const at::Tensor targets = tensors_.train.targets.read(samples);
    return targets.is_floating_point() ? targets.to(dtype) : targets;
  }
  const at::Tensor labels = at::empty({std::ssize(samples)}, at::kLong);
  std::ranges::transform(samples, labels.data_ptr<std::int64_t>(),
                         [&](std::int64_t sample) { return images_.train.labels[sample]; });
  return labels;
}

TensorBatch Dataset::gather(Split split, std::span<const std::int64_t> samples,
                            const Preprocessing& preprocessing, std::span<const Crop> crops) const {
  return images(split) != nullptr
             ? experiments::gather(*images(split), samples, preprocessing, crops)
             : experiments::gather(tensors(split), samples, preprocessing);
}

}  // namespace millrace::experiments
