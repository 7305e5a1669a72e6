#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <string>

#include "experiments/cli/config.h"
#include "experiments/data/dataset.h"

namespace millrace::experiments {

/// Throws InvalidArgument if `--predictions` cannot be written, or would replace a file without
/// `--overwrite`, or one that holds no predictions.
void require_room_for_predictions(const Config& config);

/// The CSV file of `--predictions`.
class Predictions {
 public:
  explicit Predictions(const Dataset& data);

  /// The scores [N, classes] of the next test samples.
  void add(const at::Tensor& logits);
  /// Throws Error.
  void write(const std::filesystem::path& path) const;
  [[nodiscard]] bool are_finite() const { return are_finite_; }

 private:
  const Dataset& data_;
  std::string text_;
  std::int64_t samples_ = 0;
  bool are_finite_ = true;
};

/// Quoted where CSV needs that, and after an apostrophe if a spreadsheet would run it as a formula.
std::string csv_text(std::string text);

}  // namespace millrace::experiments
