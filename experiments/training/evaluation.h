#pragma once

#include <millrace/pipeline.h>

#include <cstdint>
#include <functional>
#include <optional>

#include "experiments/results/metrics.h"
#include "experiments/training/task.h"

namespace millrace::experiments {

/// 100, so that a score does not depend on `--batch-size`, unless `--max-microbatch-size` needs
/// fewer.
std::int64_t test_batch_size(const Config& config);

/// Adds up the results of batches.
struct ScoreSums {
  /// What the mean loss divides by: the labels that are not ignored, or else the rows.
  std::int64_t samples = 0;
  double total_loss = 0;
  /// Classes among the targets, of which a sample may have several, or none.
  std::int64_t labels = 0;
  std::int64_t correct = 0;

  /// The result's metric is that of `make_metric`.
  void add(const Result& result, const at::Tensor& targets);
  /// Nothing if no batch was added.
  [[nodiscard]] std::optional<Score> score() const;
};

/// Tries each size of test batch. Throws InvalidArgument if the model does not suit the data.
/// The pipeline must keep its outputs.
void try_testing(Pipeline& pipeline, const Task& task, std::int64_t batch_size);

/// Scores the pipeline's current weights on the test set. Gives nothing without labels, or after
/// giving up at a stop signal. `on_result` gets the batches' results in order.
std::optional<Score> evaluate(Pipeline& pipeline, const Task& task, std::int64_t batch_size,
                              const std::function<void(const Result&)>& on_result = {});

}  // namespace millrace::experiments
