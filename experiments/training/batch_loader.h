#pragma once

#include <millrace/options.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "experiments/cli/config.h"
#include "experiments/data/dataset.h"
#include "experiments/data/device_images.h"
#include "experiments/data/prefetcher.h"
#include "experiments/data/sampler.h"

namespace millrace::experiments {

/// What another rank needs, beside its flags, to load the batches that rank 0 would.
struct DataSpec {
  std::optional<std::int64_t> resolution{};
  std::optional<std::int64_t> channels{};
  /// Empty without a normalisation.
  std::vector<double> mean{};
  std::vector<double> stddev{};
  std::uint64_t seed = 0;
  std::int64_t steps = 0;
  std::uint32_t checksum = 0;
};

Sampler make_sampler(const Config& config, const Dataset& data);

/// Loads rows of the training batches. It expects each step to want the rows that the last one did,
/// and has threads make those ahead.
class BatchLoader {
 public:
  /// `data` must outlive it. If `device` is a GPU, the images move there if they fit.
  BatchLoader(const Dataset& data, Preprocessing preprocessing, const Config& config,
              std::int64_t steps, at::Device device);

  /// For another rank than 0. It reads `data` unless that has been done. Throws InvalidArgument if
  /// that is not rank 0's.
  static std::shared_ptr<BatchLoader> open(Config config, const DataSpec& spec,
                                           std::optional<Dataset>& data);
  /// For `Options::load_rows`; empty for a null loader.
  static decltype(Options::load_rows) as_function(std::shared_ptr<BatchLoader> loader);

  TensorBatch load(std::int64_t step, std::int64_t first, std::int64_t count);

 private:
  /// Some rows of a batch of that size.
  struct Rows {
    std::int64_t of = 0;
    std::int64_t first = 0;
    std::int64_t count = 0;

    bool operator==(const Rows&) const = default;
  };

  [[nodiscard]] TensorBatch gather(const Step& step, const Rows& rows) const;
  void prefetch_from(std::int64_t step, const Rows& rows);

  const Dataset& data_;
  const Preprocessing preprocessing_;
  const bool augments_;
  const std::uint64_t seed_;
  const std::int64_t steps_;
  Sampler sampler_;
  std::optional<DeviceImages> on_device_;
  std::int64_t next_step_ = 0;
  Rows prefetched_rows_;
  /// Last, so that its threads end before the rest goes. A batch of another size comes out empty.
  std::optional<Prefetcher<TensorBatch>> prefetcher_;
};

}  // namespace millrace::experiments
