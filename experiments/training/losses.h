#pragma once

#include <millrace/loss.h>

#include <cstdint>
#include <string>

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

struct LossSpec {
  LossKind kind = LossKind::cross_entropy;
  double label_smoothing = 0;
  /// Then a whole batch may have no label. Its loss is 0.
  bool has_ignored_labels = false;
};

/// Labels are below `classes`.
Loss make_loss(const LossSpec& spec, std::int64_t classes);
/// Counts the right predictions, if the targets are classes or their probabilities.
Metric make_metric(const LossSpec& spec);

/// As `--loss` names it.
std::string name_of(LossKind kind);

}  // namespace millrace::experiments
