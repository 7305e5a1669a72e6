#pragma once

#include <filesystem>

#include "experiments/data/batch.h"
#include "experiments/data/tensor_rows.h"

namespace millrace::experiments {

struct TensorSplit {
  TensorRows inputs{};
  TensorRows targets{};
};

/// Data that is not images, in files that are mapped. Dimension 0 counts samples. Targets are int64
/// classes, or real values.
struct TensorData {
  TensorSplit train{};
  TensorSplit test{};
  /// The number of classes, or 0 for regression. With classes, real targets are their
  /// probabilities.
  std::int64_t classes = 0;
  /// The file of the test samples, and where they are in it.
  std::filesystem::path test_file{};
  std::vector<std::int64_t> test_rows{};
  // As in ImageDataset.
  std::vector<std::string> notes{};
  bool validates = false;
};

/// Whether `path` is a safetensors file, or a folder with one that is named after a split.
bool holds_tensors(const std::filesystem::path& path);

/// `loss` is the value of `--loss`, or empty. Throws InvalidArgument, naming the file and what is
/// wrong with it.
TensorData read_tensors(const DataRequest& request, const std::string& loss = {});

/// Takes dimension 1 as the channels.
Normalization measure_normalization(const TensorRows& inputs);

TensorBatch gather(const TensorSplit& all, std::span<const std::int64_t> samples,
                   const Preprocessing& preprocessing);

}  // namespace millrace::experiments
