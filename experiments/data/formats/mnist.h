#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "experiments/data/formats/archive.h"
#include "experiments/data/formats/image_dataset.h"

namespace millrace::experiments::formats {

/// An array of bytes in MNIST's IDX format, gzipped or not. Throws InvalidArgument.
class IdxFile {
 public:
  /// Reads the header alone, and checks it against the limits and the size of the file.
  IdxFile(const std::filesystem::path& path, int dimensions);

  [[nodiscard]] const std::vector<std::int64_t>& shape() const { return shape_; }

  /// The first `count` rows, or all if there are fewer. Checks the rest of the file too.
  std::vector<std::uint8_t> read(std::int64_t count) &&;

 private:
  GzipFile file_;
  std::vector<std::int64_t> shape_;
  std::int64_t bytes_ = 1;
};

// Fashion-MNIST has MNIST's format and file names. `name` is "mnist" or "fashion-mnist".

/// The folder of IDX files at or below `path` that is the most likely to hold `name`.
std::optional<std::filesystem::path> find_mnist(const std::filesystem::path& path,
                                                const std::string& name);

/// Where torchvision keeps the files.
std::filesystem::path torchvision_folder(const std::filesystem::path& root,
                                         const std::string& name);

/// Which of the two the folder holds, if its test labels are the official ones of either.
std::optional<std::string> official_mnist_name(const std::filesystem::path& folder);

/// As `official_mnist_name`, and failing that by the folder's name.
std::string guess_mnist_name(const std::filesystem::path& folder);

ImageDataset read_mnist(const std::filesystem::path& folder, const std::string& name,
                        const DataRequest& request);

}  // namespace millrace::experiments::formats
