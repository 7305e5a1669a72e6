#pragma once

#include <millrace/pipeline.h>

#include <cstdint>
#include <functional>
#include <optional>

#include "experiments/results/metrics.h"
#include "experiments/training/task.h"

namespace millrace::experiments {

/// Is 100, or less if the samples are large or `--max-microbatch-size` demands it. Scores thus do
/// not depend on `--batch-size`.
std::int64_t test_batch_size(const Config& config, const Task& task);

/// Adds a batch's result, whose metric must be that of `make_metric`.
void add_result(const Result& result, const at::Tensor& targets, ScoreSums& sums);

/// Evaluates one batch of each size that a test will use. Throws InvalidArgument if the model does
/// not suit the data. The pipeline must keep its outputs.
void try_testing(Pipeline& pipeline, const Task& task, std::int64_t batch_size);

/// Scores the pipeline's current weights on the test set. Returns nothing if the set has no labels,
/// or if a stop signal ends the test. `on_result` gets the batches' results in order.
std::optional<Score> evaluate(Pipeline& pipeline, const Task& task, std::int64_t batch_size,
                              const std::function<void(const Result&)>& on_result = {});

}  // namespace millrace::experiments
