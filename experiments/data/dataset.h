#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "experiments/cli/config.h"
#include "experiments/data/batch.h"
#include "experiments/data/tensors.h"
#include "models/registry.h"

namespace millrace::experiments {

enum class Split : std::uint8_t { train, test };

enum class Use : std::uint8_t {
  training,
  testing,
  /// As for training, on another rank than 0: it downloads and prints nothing.
  sharing,
};

/// What a model's weights say about the data that they take.
struct DataExpectations {
  /// The side to resize image files to, unless `--resolution` is given.
  std::optional<std::int64_t> resolution{};
  std::optional<std::int64_t> channels{};
  std::optional<std::int64_t> classes{};
  // As in DataRequest.
  std::vector<std::string> class_names{};
  std::string held_out_from{};
};

/// The training and test samples that the flags name: images, or any other tensors.
class Dataset {
 public:
  /// Throws InvalidArgument, or Error if `--download` fails.
  Dataset(const Config& config, Use use, const DataExpectations& expected = {});

  [[nodiscard]] const std::string& name() const { return images_.name; }
  [[nodiscard]] bool synthetic() const { return images_.synthetic; }
  [[nodiscard]] std::string title() const { return dataset_title(name(), synthetic()); }
  /// 0 if the targets are real values.
  [[nodiscard]] std::int64_t classes() const { return images_.classes; }
  /// Empty unless the user has named them.
  [[nodiscard]] const std::vector<std::string>& class_names() const { return images_.class_names; }
  [[nodiscard]] const std::string& held_out_from() const { return images_.held_out_from; }
  /// Whether Split::test is a validation split.
  [[nodiscard]] bool validates() const { return images_.validates; }
  /// Whether any target is kNoLabel.
  [[nodiscard]] bool has_ignored_labels() const { return has_ignored_labels_; }
  /// The name of a test sample's file, or else the sample's number.
  [[nodiscard]] std::string test_name(std::int64_t sample) const;
  /// The first test sample with a number that is NaN or infinite as `dtype`.
  [[nodiscard]] std::optional<std::int64_t> nonfinite_test_sample(at::ScalarType dtype) const;
  [[nodiscard]] const std::filesystem::path& test_file() const { return tensors_.test_file; }
  /// The side of the images, if they may have been resized to it.
  [[nodiscard]] std::optional<std::int64_t> resolution() const { return resolution_; }
  [[nodiscard]] std::int64_t size(Split split) const;
  /// Returns null if the samples are not images.
  [[nodiscard]] const Images* images(Split split) const;

  /// The sizes with which to build the built-in `model`. Throws InvalidArgument if that model
  /// cannot take this data.
  [[nodiscard]] models::Shape shape_for(const std::string& model) const;
  /// The inputs' number of channels. Throws InvalidArgument if they cannot be normalised.
  [[nodiscard]] std::int64_t channels() const;
  [[nodiscard]] Normalization measure_normalization() const;
  /// A checksum of all samples, with which `--resume` notices other data.
  [[nodiscard]] std::uint32_t checksum() const;

  [[nodiscard]] TensorBatch gather(Split split, std::span<const std::int64_t> samples,
                                   const Preprocessing& preprocessing,
                                   std::span<const Crop> crops = {}) const;

  /// What `gather` would give of those, without reading an input.
  [[nodiscard]] at::Tensor training_targets(std::span<const std::int64_t> samples,
                                            at::ScalarType dtype) const;

 private:
  void load_tensors(const DataRequest& request, const Config& config);
  [[nodiscard]] const TensorSplit& tensors(Split split) const {
    return split == Split::train ? tensors_.train : tensors_.test;
  }

  /// If the samples are not images, this still holds the name, the classes and the notes.
  ImageDataset images_;
  TensorData tensors_;
  std::optional<std::int64_t> resolution_;
  bool has_ignored_labels_ = false;
  mutable std::optional<std::uint32_t> checksum_;
};

}  // namespace millrace::experiments
