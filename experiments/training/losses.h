#pragma once

#include <millrace/loss.h>

#include <cstdint>

namespace millrace::experiments {

enum class LossKind : std::uint8_t {
  cross_entropy,
  squared_error,
  /// For timing: the squared distance from a number between 0 and 1 for each sample.
  distance_from_label,
  /// For timing a model whose output is not known in advance: cross-entropy if that could be
  /// scores, else that distance.
  whichever_fits,
};

/// Labels are below `classes`.
Loss make_loss(LossKind kind, std::int64_t classes);

}  // namespace millrace::experiments
