#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace millrace::experiments {

/// The label of a sample that has none, which cross-entropy ignores.
inline constexpr std::int64_t kNoLabel = -100;

inline constexpr std::int64_t kDefaultCacheBytes = 256 << 20;

/// Labelled images of one size, in the order [image, channel, row, column].
struct Images {
  std::int64_t channels = 0;
  std::int64_t height = 0;
  std::int64_t width = 0;
  std::vector<std::uint8_t> pixels{};
  std::vector<std::int64_t> labels{};
  /// Replaces `pixels` for images of more than 8 bits. White is 65535.
  std::vector<std::uint16_t> deep_pixels{};
  /// If set, the pixels are not in memory, and this makes those of some images. Any thread may call
  /// it. It throws InvalidArgument for a damaged file.
  std::function<Images(std::span<const std::int64_t> samples)> fetch{};

  [[nodiscard]] std::int64_t size() const { return std::ssize(labels); }

  /// Those images, in memory.
  [[nodiscard]] Images select(std::span<const std::int64_t> samples) const;
  /// Calls `use` with all images in order, some at a time and in memory. Threads fetch them ahead.
  void for_each_block(const std::function<void(const Images&)>& use) const;
  /// Fetches all images for good, if they have at most that many bytes.
  void keep_within(std::int64_t bytes);

  /// Calls `use` with whichever pixels there are.
  template <class Use>
  void with_pixels(Use use) const {
    deep_pixels.empty() ? use(std::span(pixels)) : use(std::span(deep_pixels));
  }

  /// One channel of one image, within the pixels that `with_pixels` gives.
  template <class Pixel>
  [[nodiscard]] std::span<Pixel> plane(std::span<Pixel> all, std::int64_t image,
                                       std::int64_t channel) const {
    return all.subspan(((image * channels) + channel) * height * width, height * width);
  }
};

struct ImageDataset {
  std::string name{};
  bool synthetic = false;
  std::int64_t classes = 0;
  Images train{};
  Images test{};
  /// What the user should know about how the files were read, a line each.
  std::vector<std::string> notes{};
  /// The name of each label, if the user has named the classes.
  std::vector<std::string> class_names{};
  /// The names of the test images' files, if they came from files of their own.
  std::vector<std::string> test_names{};
  /// Whether `test` is a validation split, with a test split left for later.
  bool validates = false;
  /// Identifies the files, if the test images were held out from them.
  std::string held_out_from{};
};

/// The name for people, which never lets generated data pass for real.
inline std::string dataset_title(const std::string& name, bool synthetic) {
  return synthetic ? name + " (synthetic)" : name;
}

/// How many samples to take from the front of each split. Nothing: all of them.
struct SampleLimits {
  std::optional<std::int64_t> train{};
  std::optional<std::int64_t> test{};
};

struct SampleCounts {
  std::int64_t train = 0;
  std::int64_t test = 0;
};

/// How many samples `limits` ask for. Throws InvalidArgument if that is more than `available`.
SampleCounts apply_limits(const SampleLimits& limits, const SampleCounts& available);

struct DataRequest {
  /// shapes, cifar10, mnist, fashion-mnist or folder. Empty: what `path` holds, or else shapes.
  std::string name{};
  std::filesystem::path path{};
  SampleLimits limits{};
  /// Makes every image a square with this side. Nothing: they keep their size.
  std::optional<std::int64_t> resolution{};
  /// Needs no training files. `train` then has the size of an image, and no samples.
  bool test_only = false;

  // For testing saved weights.
  /// Prefers the test split to the validation split, and takes data without splits whole.
  bool is_final_test = false;
  /// The test samples need no labels.
  bool predicts = false;
  /// These two come from the training's ImageDataset, through the weights' metadata.
  std::vector<std::string> class_names{};
  std::string held_out_from{};

  /// A split whose images take more bytes is not held in memory, unless its file has them as they
  /// are needed.
  std::int64_t cache_bytes = kDefaultCacheBytes;
};

/// Throws InvalidArgument, naming the file and what is wrong with it.
ImageDataset load_dataset(const DataRequest& request);

/// The built-in data set: 32×32 colour images of ten kinds of figure, among clutter, at any
/// position, size and angle. An image depends only on its split and its index.
ImageDataset make_shapes(const SampleLimits& limits);

}  // namespace millrace::experiments
