#include "experiments/training/evaluation.h"

#include <millrace/error.h>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "experiments/cli/process.h"
#include "experiments/training/pipeline_options.h"

namespace millrace::experiments {
namespace {

/// Enough to keep the stages busy, and few enough that the test set is never all in floats.
constexpr std::size_t kBatchesPerGroup = 20;
constexpr std::size_t kBytesPerGroup = 64 << 20;

/// Uses no tensor operation, because every training step calls it.
std::int64_t count_labels(const at::Tensor& classes) {
  const at::Tensor dense = classes.contiguous();
  const std::span labels(dense.const_data_ptr<std::int64_t>(), dense.numel());
  return std::ssize(labels) - std::ranges::count(labels, kNoLabel);
}

void try_test_batch(Pipeline& pipeline, const Task& task, std::int64_t rows) {
  const Batch batch = task.rows(Split::test, 0, rows);
  const at::Tensor& targets = batch.target.tensor();
  at::Tensor output;
  try {
    output = pipeline.evaluate(batch.input, batch.target).output;
  } catch (const StageError& error) {
    throw InvalidArgument(fmt::format("the model fails on a batch of {} test samples: {}",
                                      targets.size(0), error.what()));
  }
  // The loss notices too few outputs only once a batch has one of the missing labels.
  const std::int64_t classes = task.data().classes();
  if (task.loss().kind == LossKind::cross_entropy && !targets.is_floating_point() &&
      (output.dim() != targets.dim() + 1 || output.size(1) < classes)) {
    throw InvalidArgument(fmt::format(
        "the model's output for a batch of {} test samples has shape {}; it must be [samples, {}], "
        "a score for each class",
        targets.size(0), output.sizes().vec(), classes));
  }
}

/// Refuses a test sample with NaN or infinity, unless the model copes: a tabular model may take NaN
/// for "missing". Images are always refused, because convolution kernels differ on such input.
void require_finite_test_loss(Pipeline& pipeline, const Task& task) {
  const Dataset& data = task.data();
  if (const auto sample = data.nonfinite_test_sample(task.preprocessing().dtype)) {
    const Batch batch = task.rows(Split::test, *sample, 1);
    if (batch.input.tensor().dim() == 4 ||
        !std::isfinite(pipeline.evaluate(batch.input, batch.target).loss)) {
      throw InvalidArgument(fmt::format(
          "the test sample in row {} of {} has a NaN or infinite number; mend or remove it",
          data.test_name(*sample), data.test_file().string()));
    }
  }
}

}  // namespace

std::int64_t test_batch_size(const Config& config, const Task& task) {
  constexpr std::size_t kMostBytes = 16 << 20;
  const std::size_t bytes = task.rows(Split::test, 0, 1).input.tensor().nbytes();
  const auto usual =
      static_cast<std::int64_t>(std::clamp<std::size_t>(kMostBytes / (bytes + 1), 8, 100));
  const std::int64_t most = config.max_microbatch_size.value_or(usual);
  return std::min(usual, most * microbatches_of(config).value_or(1));
}

void add_result(const Result& result, const at::Tensor& targets, ScoreSums& sums) {
  const bool is_real = targets.is_floating_point();
  const std::int64_t counted = is_real ? targets.size(0) : count_labels(targets);
  sums.samples += counted;
  sums.total_loss += result.loss * static_cast<double>(counted);
  if (!std::isnan(result.metric)) {
    sums.labels += is_real ? targets.numel() / targets.size(1) : counted;
    sums.correct += std::llround(result.metric);
  }
}

void try_testing(Pipeline& pipeline, const Task& task, std::int64_t batch_size) {
  try_test_batch(pipeline, task, batch_size);
  const std::int64_t samples = task.data().size(Split::test);
  if (samples > batch_size && samples % batch_size != 0) {
    try_test_batch(pipeline, task, samples % batch_size);
  }
  require_finite_test_loss(pipeline, task);
}

std::optional<Score> evaluate(Pipeline& pipeline, const Task& task, std::int64_t batch_size,
                              const std::function<void(const Result&)>& on_result) {
  const std::int64_t samples = task.data().size(Split::test);
  ScoreSums sums;
  for (std::int64_t next = 0; next < samples;) {
    if (stop_signal() != 0) {
      return std::nullopt;
    }
    std::vector<Batch> group;
    for (std::size_t bytes = 0;
         next < samples && group.size() < kBatchesPerGroup && bytes < kBytesPerGroup;
         next += batch_size) {
      bytes += group.emplace_back(task.rows(Split::test, next, batch_size)).input.tensor().nbytes();
    }
    for (const Result& result : pipeline.evaluate(group)) {
      add_result(result, group.at(result.index).target.tensor(), sums);
      if (on_result) {
        on_result(result);
      }
    }
  }
  return sums.score();
}

}  // namespace millrace::experiments
