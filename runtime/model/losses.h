#pragma once

#include <millrace/loss.h>

#include <span>

#include "runtime/model/autograd.h"
#include "runtime/model/layers.h"

// Losses that a pipeline would train wrongly. Both functions throw Error, with the cause.

namespace millrace {

/// A micro-batch as the loss sees it.
struct Scored {
  Value output;
  Value target;
};

/// Compares the gradient of the loss on both micro-batches together with that of their mean by
/// rows. Where the two cannot be joined, or the loss draws random numbers, it finds nothing.
void require_mean_over_rows(const Loss& loss, const Scored& first, const Scored& second);

/// `value` is the loss of `output`. It may also depend on the layers' parameters, or on
/// `replicas` for them, but on nothing else that wants a gradient.
void require_no_parameters_in_loss(const at::Tensor& value, const Value& output,
                                   std::span<const Layer> layers, const Tensors& replicas = {});

}  // namespace millrace
