#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "experiments/output/summary.h"

namespace millrace::experiments {

struct Estimate {
  /// Nothing without a value.
  std::optional<double> mean{};
  /// The mean's standard error; nothing without two values.
  std::optional<double> error{};
};

Estimate estimate_of(std::span<const double> values);

/// The runs of a comparison that differ only in their seed. Only those that completed count in
/// the estimates; a difference or a speed-up also needs that of the seed's baseline.
struct RunGroup {
  std::string schedule{};
  int stages = 1;
  int microbatches = 1;
  int runs = 0;
  int completed = 0;
  Estimate test_accuracy{};
  /// In accuracy, from the baseline.
  Estimate difference{};
  Estimate test_loss{};
  Estimate loss_difference{};
  Estimate fresh_accuracy{};
  Estimate speed_up{};
  /// Whether any of the speed-ups was.
  bool is_contended = false;
};

/// In the order of the schedules, and of the stages within each.
std::vector<RunGroup> groups_of(const Comparison& comparison);

/// For the terminal.
std::string study_table(const Comparison& comparison);

}  // namespace millrace::experiments
