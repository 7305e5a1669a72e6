#include "experiments/training/batch_loader.h"

#include <millrace/error.h>
#include <millrace/system.h>

#include <algorithm>

#include "runtime/device/backend.h"

namespace millrace::experiments {

Sampler make_sampler(const Config& config, const Dataset& data) {
  return Sampler({.kind = config.stream == "window" ? SamplerKind::window : SamplerKind::batches,
                  .samples = data.size(Split::train),
                  .batch_size = config.batch_size,
                  .drop_last = config.drop_last,
                  .shuffle = !config.no_shuffle,
                  .seed = config.seed});
}

BatchLoader::BatchLoader(const Dataset& data, Preprocessing preprocessing, const Config& config,
                         std::int64_t steps, at::Device device)
    : data_(data),
      preprocessing_(std::move(preprocessing)),
      augments_(config.augment),
      seed_(config.seed),
      steps_(steps),
      sampler_(make_sampler(config, data)) {
  const Images* images = data.images(Split::train);
  if (images != nullptr && !device.is_cpu() &&
      DeviceImages::fit(*images, system_backend().inspect(device).memory)) {
    on_device_.emplace(*images, preprocessing_, device);
  }
}

std::shared_ptr<BatchLoader> BatchLoader::open(Config config, const DataSpec& spec,
                                               std::optional<Dataset>& data) {
  if (!data) {
    data.emplace(config, Use::sharing,
                 DataExpectations{.resolution = spec.resolution, .channels = spec.channels});
  }
  if (data->checksum() != spec.checksum) {
    throw InvalidArgument("its data differs");
  }
  Preprocessing preprocessing{.dtype = config.dtype == "float64" ? at::kDouble : at::kFloat};
  if (!spec.mean.empty()) {
    preprocessing.normalization = {spec.mean, spec.stddev};
  }
  config.seed = spec.seed;
  return std::make_shared<BatchLoader>(*data, preprocessing, config, spec.steps, at::kCPU);
}

decltype(Options::load_rows) BatchLoader::as_function(std::shared_ptr<BatchLoader> loader) {
  if (!loader) {
    return {};
  }
  return [loader = std::move(loader)](std::int64_t step, std::int64_t first, std::int64_t count) {
    const auto [inputs, targets] = loader->load(step, first, count);
    return Batch{inputs, targets};
  };
}

TensorBatch BatchLoader::load(std::int64_t step, std::int64_t first, std::int64_t count) {
  const Step chosen = sampler_.step(step);
  const Rows rows{std::ssize(chosen.samples), first, count};
  if (on_device_) {
    return gather(chosen, rows);
  }
  // An epoch's shorter last batch is the exception, and starts nothing.
  if (!prefetcher_ || step != next_step_ ||
      (rows.of >= prefetched_rows_.of && rows != prefetched_rows_)) {
    prefetch_from(step, rows);
  }
  ++next_step_;
  const TensorBatch ahead = prefetcher_->next();
  return ahead.inputs.defined() ? ahead : gather(chosen, rows);
}

void BatchLoader::prefetch_from(std::int64_t step, const Rows& rows) {
  const Images* images = data_.images(Split::train);
  const bool decodes = images != nullptr && images->fetch;
  const std::int64_t sample = 0;
  const auto [input, target] = data_.gather(Split::train, {&sample, 1}, preprocessing_);
  const auto bytes = static_cast<std::int64_t>(input.nbytes() + target.nbytes()) * rows.count;
  next_step_ = step;
  prefetched_rows_ = rows;
  prefetcher_.emplace(
      steps_ - step,
      [this, step, rows, sampler = sampler_](std::int64_t ahead) mutable {
        const Step next = sampler.step(step + ahead);
        return std::ssize(next.samples) == rows.of ? gather(next, rows) : TensorBatch();
      },
      decodes ? system_info().cpu_threads : 1,
      system_backend().inspect(at::kCPU).memory / 16 / bytes);
}

TensorBatch BatchLoader::gather(const Step& step, const Rows& rows) const {
  const auto samples = std::span(step.samples).subspan(rows.first, rows.count);
  const std::vector<Crop> crops =
      augments_ ? draw_crops(seed_, step.epoch, samples) : std::vector<Crop>();
  return on_device_ ? on_device_->gather(samples, crops)
                    : data_.gather(Split::train, samples, preprocessing_, crops);
}

}  // namespace millrace::experiments
