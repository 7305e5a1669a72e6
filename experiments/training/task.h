#pragma once

#include <millrace/safetensors.h>

#include <cstdint>
#include <string>

#include "experiments/cli/config.h"
#include "experiments/data/dataset.h"
#include "experiments/training/network.h"
#include "runtime/model/weights.h"

namespace millrace::experiments {

/// A model with its starting weights, and the data for it. Every input file has been read.
class Task {
 public:
  /// Throws InvalidArgument.
  Task(const Config& config, Use use);

  [[nodiscard]] const Dataset& data() const { return data_; }
  [[nodiscard]] const Preprocessing& preprocessing() const { return preprocessing_; }

  [[nodiscard]] const LossSpec& loss() const { return loss_; }

  /// A new copy of the model, on the CPU, with the starting weights.
  [[nodiscard]] Network fresh_network() const;
  /// Gives `count` samples from `first` on, or as many as are left, without augmentation.
  [[nodiscard]] Batch rows(Split split, std::int64_t first, std::int64_t count) const;

  /// The metadata to store with the trained weights.
  [[nodiscard]] Metadata metadata() const;
  /// Lines that name the model, the data and the loss.
  [[nodiscard]] std::string describe() const;

 private:
  Task(const Config& config, Use use, const WeightFiles& init);

  Config config_;
  Dataset data_;
  Preprocessing preprocessing_;
  LossSpec loss_;
  std::map<std::string, TensorSource> initial_weights_;
  std::int64_t parameter_count_ = 0;
  std::int64_t frozen_count_ = 0;
};

}  // namespace millrace::experiments
