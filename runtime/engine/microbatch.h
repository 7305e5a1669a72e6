#pragma once

#include <millrace/loss.h>

#include <vector>

#include "runtime/engine/router.h"

// From the caller's tensors to messages on the stages' devices.
#include "runtime/engine/resolved_options.h"

namespace millrace {

/// The micro-batches, as `tensor_split` makes them but without the empty ones. They are views.
/// Throws InvalidArgument for a batch that no pipeline could take.
std::vector<Batch> split_batch(const Batch& batch, int microbatches);

/// Throws InvalidArgument unless `target` is fit for a batch of `rows` samples.
void require_target(const Value& target, std::int64_t rows);

/// Each micro-batch's share of the batch's mean loss.
std::vector<double> loss_shares(const std::vector<Batch>& microbatches, const Loss& loss);

/// A copy of `value` for a stage on `device`. The caller may reuse its tensors at once.
Message to_device(const Value& value, at::Device device, bool channels_last, Backend& backend,
                  Router& router);

}  // namespace millrace
