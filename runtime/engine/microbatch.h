#pragma once

#include <millrace/loss.h>

#include <vector>

#include "runtime/engine/router.h"

// From the caller's tensors to messages on the stages' devices.
#include <millrace/options.h>

#include <algorithm>

#include "runtime/engine/resolved_options.h"

namespace millrace {

/// The micro-batches, as `tensor_split` makes them but without the empty ones. They are views.
/// Throws InvalidArgument for a batch that no pipeline could take.
std::vector<Batch> split_batch(const Batch& batch, int microbatches);

/// Throws InvalidArgument unless `target` is fit for a batch of `rows` samples.
void require_target(const Value& target, std::int64_t rows);

/// One training batch that the processes load themselves.
struct RowRequest {
  std::int64_t batch = 0;
  std::int64_t rows = 0;
  /// At most the rows.
  int microbatches = 1;

  /// Where a micro-batch begins, as `split_batch` has it.
  [[nodiscard]] std::int64_t first_row(int microbatch) const {
    return (rows / microbatches * microbatch) +
           std::min<std::int64_t>(microbatch, rows % microbatches);
  }
};

/// Calls `load_rows` once for the micro-batches from `first` up to `end`, and divides its rows.
/// Throws InvalidArgument.
std::vector<Batch> load_microbatches(const Options& options, const RowRequest& request, int first,
                                     int end);

/// What the micro-batch's mean loss divides by. Throws InvalidArgument.
double loss_weight(const Batch& microbatch, const Loss& loss);
/// From the weights of a batch's micro-batches, each one's share of the batch's mean loss.
std::vector<double> loss_shares(std::vector<double> weights, std::int64_t rows);

/// A copy of `value` for a stage on `device`. The caller may reuse its tensors at once.
Message to_device(const Value& value, at::Device device, bool channels_last, Backend& backend,
                  Router& router);

}  // namespace millrace
