#pragma once

#include <cstdint>
#include <string>

#include "experiments/config.h"
#include "experiments/data/corpus.h"
#include "experiments/training/model.h"
#include "runtime/io/safetensors.h"

namespace millrace::experiments {

/// A model with its starting weights, and the data for it. Every input file has been read.
class Task {
 public:
  /// Throws InvalidArgument.
  Task(const Config& config, bool test_only);

  [[nodiscard]] const Corpus& data() const { return data_; }
  [[nodiscard]] const Preprocessing& preprocessing() const { return preprocessing_; }

  /// A new copy of the model, on the CPU, with the starting weights.
  [[nodiscard]] Model fresh_model() const;
  /// `count` samples from `first` on, or as many as there are, without augmentation.
  [[nodiscard]] Batch rows(Split split, std::int64_t first, std::int64_t count) const;

  /// For the files of the trained weights.
  [[nodiscard]] Metadata metadata() const;
  /// Lines that name the model and the data.
  [[nodiscard]] std::string describe() const;

 private:
  Task(const Config& config, bool test_only, const io::TensorFile& init);

  Config config_;
  Corpus data_;
  Preprocessing preprocessing_;
  NamedTensors initial_weights_;
  std::int64_t parameter_count_ = 0;
};

}  // namespace millrace::experiments
