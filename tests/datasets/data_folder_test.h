#pragma once

#include <gmock/gmock.h>

#include <string>
#include <utility>

#include "experiments/data/formats/image_dataset.h"
#include "tests/datasets/fixtures.h"
#include "tests/experiments/helpers.h"

namespace millrace::experiments {

inline testing::AssertionResult same_images(const Images& found, const Images& expected) {
  const char* difference = found.channels != expected.channels ? "channels"
                           : found.height != expected.height   ? "heights"
                           : found.width != expected.width     ? "widths"
                           : found.labels != expected.labels   ? "labels"
                           : found.pixels != expected.pixels   ? "pixels"
                                                               : nullptr;
  return difference == nullptr ? testing::AssertionSuccess()
                               : testing::AssertionFailure() << "the " << difference << " differ";
}

class DataFolderTest : public FolderTest {
 protected:
  /// The request's path is relative to the test's folder.
  [[nodiscard]] ImageDataset load(DataRequest request = {}) const {
    request.path = folder / request.path;
    return load_dataset(request);
  }

  [[nodiscard]] auto loading(DataRequest request = {}) const {
    return [this, request = std::move(request)] { return load(request); };
  }

  void write_idx(const std::string& prefix, const Images& images) {
    write(prefix + "-images-idx3-ubyte", fixtures::idx_images(images));
    write(prefix + "-labels-idx1-ubyte", fixtures::idx_labels(images));
  }

  void write_numbered_pngs(const std::string& split, const Images& images) {
    for (std::int64_t i = 0; i < images.size(); ++i) {
      write(split + "/" + std::to_string(images.labels[i]) + "/img" + std::to_string(i) + ".png",
            fixtures::png(images, i));
    }
  }
};

}  // namespace millrace::experiments
