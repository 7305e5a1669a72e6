#include "experiments/data/sampler.h"

#include <millrace/error.h>

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "experiments/data/formats/random.h"

namespace millrace::experiments {

Sampler::Sampler(const Options& options) : options_(options) {
  const bool is_window = options.kind == SamplerKind::window;
  if ((is_window || options.drop_last) && options.samples < options.batch_size) {
    throw InvalidArgument(fmt::format(
        "{} needs a full batch, but there are only {} training samples for --batch-size {}; give "
        "a smaller batch or more samples",
        is_window ? "--stream window" : "--drop-last", options.samples, options.batch_size));
  }
}

Step Sampler::step(std::int64_t number) {
  Step step = options_.kind == SamplerKind::window ? window(number) : fresh_batch(number);
  step.epoch = epoch_of(number);
  step.ends_epoch = epoch_of(number + 1) != step.epoch;
  return step;
}

std::int64_t Sampler::steps_in(std::int64_t epochs) const {
  if (options_.kind == SamplerKind::window) {
    return (epochs * options_.samples) - (options_.batch_size - 1);
  }
  return epochs * batches_per_epoch();
}

std::int64_t Sampler::epoch_of(std::int64_t step) const {
  if (options_.kind == SamplerKind::window) {
    return (step + options_.batch_size - 1) / options_.samples;
  }
  return step / batches_per_epoch();
}

std::vector<std::int64_t> Sampler::batch_sizes(std::int64_t steps) const {
  const std::int64_t usual = std::min(options_.batch_size, options_.samples);
  const std::int64_t rest = options_.samples % usual;
  const bool keeps_rest = options_.kind == SamplerKind::batches && !options_.drop_last;
  if (keeps_rest && rest > 0 && steps >= batches_per_epoch()) {
    return {usual, rest};
  }
  return {usual};
}

std::int64_t Sampler::batches_per_epoch() const {
  return options_.drop_last ? options_.samples / options_.batch_size
                            : 1 + ((options_.samples - 1) / options_.batch_size);
}

const std::vector<std::int64_t>& Sampler::order(std::int64_t epoch) {
  Order& order = orders_[epoch % 2];
  if (order.epoch != epoch) {
    order.epoch = epoch;
    order.samples.resize(options_.samples);
    std::iota(order.samples.begin(), order.samples.end(), std::int64_t{0});
    if (options_.shuffle) {
      Random random(options_.seed, epoch);
      for (std::size_t left = order.samples.size(); left > 1; --left) {
        std::swap(order.samples[left - 1], order.samples[random.below(left)]);
      }
    }
  }
  return order.samples;
}

Step Sampler::fresh_batch(std::int64_t number) {
  const std::int64_t epoch = epoch_of(number);
  const std::int64_t per_epoch =
      std::min(options_.samples, batches_per_epoch() * options_.batch_size);
  const std::int64_t begin = (number % batches_per_epoch()) * options_.batch_size;
  const std::int64_t end = std::min(begin + options_.batch_size, per_epoch);
  const std::vector<std::int64_t>& samples = order(epoch);
  return {.samples = {samples.begin() + begin, samples.begin() + end},
          .samples_seen = (epoch * per_epoch) + end};
}

Step Sampler::window(std::int64_t number) {
  // Counted over all epochs, sample i lives in slot i mod the batch size.
  const std::int64_t end = number + options_.batch_size;
  std::vector<std::int64_t> slots(options_.batch_size);
  for (std::int64_t i = number; i < end; ++i) {
    slots[i % options_.batch_size] = order(i / options_.samples)[i % options_.samples];
  }
  const std::int64_t fresh = number == 0 ? options_.batch_size : 1;
  return {.samples = std::move(slots),
          .samples_seen = end,
          .first_fresh = (end - fresh) % options_.batch_size,
          .fresh = end <= options_.samples ? fresh : 0};
}

}  // namespace millrace::experiments
