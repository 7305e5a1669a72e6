#include "experiments/data/formats/image_folder.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "experiments/data/formats/image_file.h"
#include "experiments/data/formats/resize.h"
#include "experiments/data/formats/split_folders.h"
#include "experiments/data/formats/splits.h"

namespace millrace::experiments::formats {
namespace {

constexpr std::int64_t kLargestChosenSide = 224;

ImageShape common_shape(const SplitFiles& files, std::optional<std::int64_t> resolution,
                        std::vector<std::string>& notes) {
  ImageShape common;
  bool mixed = false;
  std::vector<std::int64_t> short_sides;
  for (const auto* split : {&files.train, &files.test}) {
    for (const LabelledFile& file : *split) {
      const ImageShape shape = read_image_shape(file.path);
      mixed |= common.height > 0 && (shape.height != common.height || shape.width != common.width);
      common = {std::max(common.channels, shape.channels), shape.height, shape.width,
                common.is_deep || shape.is_deep};
      short_sides.push_back(std::min(shape.height, shape.width));
    }
  }
  if (mixed && !resolution) {
    const auto median = short_sides.begin() + (std::ssize(short_sides) / 2);
    std::ranges::nth_element(short_sides, median);
    resolution = std::min(*median, kLargestChosenSide);
    notes.push_back(
        fmt::format("the images differ in size, and become {0}x{0}; --resolution chooses another",
                    *resolution));
  }
  return {common.channels, resolution.value_or(common.height), resolution.value_or(common.width),
          common.is_deep};
}

std::vector<LabelledFile> first_files(const std::vector<LabelledFile>& files, std::int64_t count) {
  std::vector<LabelledFile> chosen;
  for (const std::int64_t sample : first_samples(labels_of(files), count)) {
    chosen.push_back(files[sample]);
  }
  return chosen;
}

Images decode_files(const std::vector<LabelledFile>& files, const ImageShape& shape) {
  Images images{shape.channels, shape.height, shape.width, {}, labels_of(files)};
  const std::size_t values = files.size() * shape.values();
  shape.is_deep ? images.deep_pixels.reserve(values) : images.pixels.reserve(values);
  for (const LabelledFile& file : files) {
    Image image = read_image(file.path);
    if (shape.is_deep && !image.shape.is_deep) {
      constexpr int kWhiteToWhite = 257;
      for (std::uint16_t& value : image.pixels) {
        value *= kWhiteToWhite;
      }
    }
    if (shape.is_deep) {
      append_resized<std::uint16_t>(image.pixels, image.shape, shape, images.deep_pixels);
    } else {
      append_resized<std::uint16_t>(image.pixels, image.shape, shape, images.pixels);
    }
  }
  return images;
}

}  // namespace

ImageDataset read_image_folder(const std::filesystem::path& folder, const DataRequest& request) {
  const SplitFiles files = list_splits(folder, request);
  ImageDataset data{.name = "folder",
                    .classes = std::ssize(files.classes),
                    .notes = files.notes,
                    .class_names = files.classes,
                    .validates = files.validates,
                    .held_out_from = files.held_out_from};
  const SampleCounts counts = apply_limits(
      request.limits, {request.test_only ? 0 : std::ssize(files.train), std::ssize(files.test)});
  if (counts.test == 0) {
    return data;
  }
  const ImageShape shape = common_shape(files, request.resolution, data.notes);
  check_dataset_size(shape, counts.train + counts.test);
  const std::vector<LabelledFile> test = first_files(files.test, counts.test);
  data.train = decode_files(first_files(files.train, counts.train), shape);
  data.test = decode_files(test, shape);
  for (const LabelledFile& file : test) {
    data.test_names.push_back(file.path.lexically_relative(request.path));
  }
  return data;
}

}  // namespace millrace::experiments::formats
