#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace millrace::experiments {

enum class SamplerKind : std::uint8_t {
  batches,  ///< every step has fresh samples
  window,   ///< every step puts one new sample into a replay batch, in place of the oldest
};

/// One training step's share of the data.
struct Step {
  /// The batch, as indices into the training set.
  std::vector<std::int64_t> samples{};
  /// Counts from 0.
  std::int64_t epoch = 0;
  bool ends_epoch = false;
  /// New samples so far, including this step's.
  std::int64_t samples_seen = 0;
  /// In a window, the range of rows with samples that no earlier step has had, in any epoch.
  std::int64_t first_fresh = 0;
  std::int64_t fresh = 0;
};

/// Chooses the samples of each training step. They depend only on the options and the step's
/// number, so a resumed run can start at any step.
class Sampler {
 public:
  struct Options {
    SamplerKind kind = SamplerKind::batches;
    std::int64_t samples = 0;
    std::int64_t batch_size = 1;
    bool drop_last = false;
    bool shuffle = true;
    std::uint64_t seed = 0;
  };

  /// Throws InvalidArgument if an epoch would have no step.
  explicit Sampler(const Options& options);

  /// Steps count from 0. Reading them in order is fastest, since each epoch is shuffled once.
  Step step(std::int64_t number);

  [[nodiscard]] std::int64_t steps_in(std::int64_t epochs) const;
  [[nodiscard]] std::int64_t epoch_of(std::int64_t step) const;
  /// The sizes of the batches among the first `steps`: the usual one, then any shorter last one.
  [[nodiscard]] std::vector<std::int64_t> batch_sizes(std::int64_t steps) const;

 private:
  [[nodiscard]] std::int64_t batches_per_epoch() const;
  const std::vector<std::int64_t>& order(std::int64_t epoch);
  Step fresh_batch(std::int64_t number);
  Step window(std::int64_t number);

  Options options_;

  struct Order {
    std::int64_t epoch = -1;
    std::vector<std::int64_t> samples{};
  };
  /// The shuffled orders of an even and an odd epoch, because a window can straddle two epochs.
  std::array<Order, 2> orders_{};
};

}  // namespace millrace::experiments
