#include "experiments/data/formats/image_folder.h"

#include <fmt/format.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "experiments/data/formats/class_folders.h"
#include "experiments/data/formats/image_file.h"
#include "experiments/data/formats/limits.h"
#include "experiments/data/formats/resize.h"
#include "experiments/data/formats/splits.h"
#include "runtime/util/crc32c.h"

namespace millrace::experiments::formats {
namespace {

namespace fs = std::filesystem;

/// Which files of an image folder are for training and testing, and of which class.
struct SplitFiles {
  std::vector<std::string> classes{};
  std::vector<LabelledFile> train{};
  std::vector<LabelledFile> test{};
  // As in ImageDataset.
  std::vector<std::string> notes{};
  bool validates = false;
  std::string held_out_from{};
};

using Paths = std::vector<fs::path>;

constexpr std::size_t kHoldOutEvery = 10;
constexpr std::size_t kChecksumDigits = 8;

Part part_of(const fs::path& folder) { return part_named(folder.filename()); }

/// Past folders that hold nothing but the next one, as in seg_train/seg_train, up to any of
/// `classes`.
fs::path innermost(fs::path folder, const std::vector<std::string>& classes = {}) {
  for (Paths inner; !holds_image(folder) && (inner = subfolders_with_images(folder)).size() == 1 &&
                    std::ranges::count(classes, inner[0].filename().string()) == 0;) {
    folder = inner[0];
  }
  return folder;
}

bool has_classes(const fs::path& folder) {
  return subfolders_with_images(innermost(folder)).size() >= 2;
}

/// Whether its subfolders are splits. A class may well be named "train" or "test tube".
bool has_splits(const fs::path& folder) {
  Paths splits;
  Paths others;
  for (const fs::path& each : subfolders_with_images(folder)) {
    (part_of(each) == Part::none ? others : splits).push_back(each);
  }
  if (splits.empty() || others.empty()) {
    return !splits.empty();
  }
  const auto trains = std::ranges::count(splits, Part::train, part_of);
  const bool has_both = trains > 0 && trains < std::ssize(splits);
  if (std::ranges::none_of(splits, has_classes)) {
    const auto is_plain = [](const fs::path& each) {
      return rest_of_name(each.filename()).empty();
    };
    return has_both && (others.size() < splits.size() || std::ranges::all_of(splits, is_plain));
  }
  if (has_both || others.size() == 1 || std::ranges::none_of(others, has_classes)) {
    return true;
  }
  refuse(splits.front(),
         "may be a split or a class; give --data that folder, or rename it if it is a class");
}

bool has_splits_or_classes(const fs::path& folder) {
  const Paths inner = subfolders(folder);
  if (std::ranges::count_if(inner, holds_image) >= 2) {
    return true;
  }
  if (std::ranges::any_of(inner, [](const auto& each) { return part_of(each) != Part::none; }) &&
      has_splits(folder)) {
    return true;
  }
  // Classes may keep their images further down. Folders that have splits are data sets instead.
  const Paths with_images = subfolders_with_images(folder);
  return with_images.size() >= 2 && std::ranges::none_of(with_images, has_splits);
}

/// Folders with subfolders may be classes, but also a data set beside other pictures, or splits
/// under names that are not known here.
void require_clear_classes(const fs::path& folder) {
  const Paths all = subfolders_with_images(folder);
  Paths nested;
  std::ranges::copy_if(all, std::back_inserter(nested), has_classes);
  const auto names_in = [](const fs::path& each) {
    Paths inner = subfolders_with_images(innermost(each));
    std::ranges::transform(inner, inner.begin(), &fs::path::filename);
    return inner;
  };
  const bool is_alone = nested.size() == 1 && std::ranges::count_if(all, holds_image) < 2;
  if (is_alone ||
      (nested.size() > 1 && all.size() <= 3 && names_in(nested[0]) == names_in(nested[1]))) {
    refuse(nested[0],
           "may be a class, a split or a data set; give --dataset folder if it is a class, name "
           "splits train and test, or give that folder as --data");
  }
}

/// Sorts a folder's files into SplitFiles.
class SplitLister {
 public:
  SplitLister(fs::path folder, const DataRequest& request)
      : folder_(std::move(folder)), request_(request) {
    files_.classes = request.class_names;
  }

  SplitFiles list() && {
    const bool takes_all = request_.predicts && holds_image(folder_);
    !takes_all&& has_splits(folder_) ? list_split_folders() : list_one_folder();
    if (!left_out_.empty()) {
      std::ranges::sort(left_out_);
      files_.notes.push_back(fmt::format(
          "left out, as no image of a class: {}{}", left_out_.front().string(),
          left_out_.size() > 1 ? fmt::format(" and {} more", left_out_.size() - 1) : ""));
    }
    return std::move(files_);
  }

 private:
  void list_split_folders() {
    Paths unused = subfolders_with_images(folder_);
    const std::optional<fs::path> train = path_of_part(unused, Part::train);
    if (train) {
      std::erase(unused, *train);
      list_training(*train);
    } else if (!request_.test_only) {
      refuse(folder_, fmt::format("has {}/, but no train/", unused.front().filename().string()));
    }

    Paths candidates = unused;
    std::erase_if(candidates,
                  [&](const fs::path& split) { return !request_.predicts && !has_labels(split); });
    const std::optional<fs::path> chosen = choose_among(candidates);
    if (chosen) {
      std::erase(unused, *chosen);
      list_testing(*chosen);
    } else if (train) {
      hold_out();
    } else {
      refuse_unlabelled(unused.front());
    }
    for (const fs::path& split : unused) {
      const bool is_split = part_of(split) != Part::none;
      files_.notes.push_back(fmt::format("{} is not used{}", split.string(),
                                         !is_split            ? ""
                                         : !has_labels(split) ? ", since it has no labels"
                                         : files_.validates   ? "; millrace-eval tests on it"
                                                              : ""));
    }
  }

  std::optional<fs::path> choose_among(const Paths& splits) {
    const std::optional<fs::path> validation = path_of_part(splits, Part::validation);
    const std::optional<fs::path> test = path_of_part(splits, Part::test);
    if (validation && test) {
      files_.validates = !request_.is_final_test;
      files_.notes.push_back(fmt::format("{} on {}", files_.validates ? "validating" : "testing",
                                         (files_.validates ? validation : test)->string()));
      return files_.validates ? validation : test;
    }
    if (validation || test) {
      return test ? test : validation;
    }
    return request_.predicts ? path_of_part(splits, Part::unlabelled) : std::nullopt;
  }

  void list_one_folder() {
    if (!request_.is_final_test) {
      if (request_.name.empty()) {
        require_clear_classes(folder_);
      }
      list_training(folder_);
      hold_out();
      return;
    }
    const fs::path place = fs::canonical(folder_);
    if (files_.classes.empty() && part_of(place) != Part::none && part_of(place) != Part::train) {
      if (const auto train = path_of_part(subfolders(place.parent_path()), Part::train)) {
        list_training(*train);
      }
    }
    list_testing(folder_);
    const std::string& then = request_.held_out_from;
    const std::string now = fingerprint_of(files_.test);
    if (!request_.predicts && then.starts_with(now.substr(0, kChecksumDigits))) {
      files_.train = std::exchange(files_.test, {});
      hold_out();
    } else if (!request_.predicts && then.ends_with(now.substr(kChecksumDigits))) {
      refuse(folder_,
             "has the name of the folder that the weights were trained on, but other files, so "
             "the held-out ones cannot be told; put the images to test on in a folder named test");
    } else if (part_of(place) == Part::none && !files_.test.empty() &&
               files_.test.front().label != kNoLabel) {
      files_.notes.push_back(fmt::format(
          "all of {} is used, so none of it should have been trained on", folder_.string()));
    }
  }

  [[nodiscard]] bool has_labels(const fs::path& split) const {
    const Paths inner = subfolders_with_images(innermost(split, files_.classes));
    const auto is_known = [&](const fs::path& each) {
      return std::ranges::count(files_.classes, each.filename().string()) > 0;
    };
    if (!request_.predicts) {
      return inner.size() >= 2 || std::ranges::any_of(inner, is_known);
    }
    return !inner.empty() && std::ranges::all_of(inner, is_known);
  }

  [[noreturn]] static void refuse_unlabelled(const fs::path& split) {
    refuse(split,
           "needs two or more folders of images, one a class; millrace-eval --predictions takes "
           "images without labels");
  }

  std::vector<LabelledFile> labelled_files(const fs::path& split) {
    const ClassFolders classes = list_classes(innermost(split, files_.classes), left_out_);
    if (files_.classes.empty()) {
      for (const auto& [name, images] : classes) {
        files_.classes.push_back(name);
      }
    }
    return in_sample_order(classes, files_.classes);
  }

  void list_training(const fs::path& split) {
    if (!has_classes(split)) {
      refuse(split, "needs two or more folders of images, one a class");
    }
    files_.train = labelled_files(split);
  }

  void list_testing(const fs::path& split) {
    const bool has_loose_images = holds_image(innermost(split, files_.classes));
    if (has_labels(split) && !(request_.predicts && has_loose_images)) {
      files_.test = labelled_files(split);
      return;
    }
    if (!request_.predicts) {
      refuse_unlabelled(split);
    }
    for (fs::path& image : images_under(split, left_out_)) {
      files_.test.push_back({std::move(image), kNoLabel});
    }
  }

  /// A checksum of the files' names, and one of the folder's.
  [[nodiscard]] std::string fingerprint_of(const std::vector<LabelledFile>& files) const {
    std::uint32_t checksum = 0;
    for (const auto& [path, label] : files) {
      checksum = crc32c(fmt::format("{} {}\n", label, path.filename().string()), checksum);
    }
    return fmt::format("{:08x}{:08x}", checksum,
                       crc32c(fs::canonical(folder_).filename().string()));
  }

  /// Begins with the second of each class, so that a class of two is in both splits.
  void hold_out() {
    files_.held_out_from = fingerprint_of(files_.train);
    std::vector<std::size_t> seen(files_.classes.size());
    for (LabelledFile& file : std::exchange(files_.train, {})) {
      const bool held_out = seen[file.label]++ % kHoldOutEvery == 1;
      (held_out ? files_.test : files_.train).push_back(std::move(file));
    }
    files_.notes.push_back(
        fmt::format("{} has no test/ or val/ with labels, so every {}th image of each class is "
                    "held out",
                    folder_.string(), kHoldOutEvery));
  }

  fs::path folder_;
  const DataRequest& request_;
  SplitFiles files_;
  Paths left_out_;
};

SplitFiles list_splits(const fs::path& folder, const DataRequest& request) {
  return SplitLister(folder, request).list();
}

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

Images images_in(const std::vector<LabelledFile>& files, const ImageShape& shape,
                 std::int64_t cache_bytes) {
  Images images{shape.channels, shape.height, shape.width, {}, labels_of(files)};
  images.fetch = [all = std::make_shared<const std::vector<LabelledFile>>(files),
                  shape](std::span<const std::int64_t> samples) {
    std::vector<LabelledFile> chosen;
    for (const std::int64_t sample : samples) {
      chosen.push_back((*all)[sample]);
    }
    return decode_files(chosen, shape);
  };
  images.keep_within(cache_bytes);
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
  const std::vector<LabelledFile> test = first_files(files.test, counts.test);
  data.train = images_in(first_files(files.train, counts.train), shape, request.cache_bytes);
  data.test = images_in(test, shape, request.cache_bytes);
  for (const LabelledFile& file : test) {
    data.test_names.push_back(file.path.lexically_relative(request.path));
  }
  return data;
}

std::optional<fs::path> find_image_folder(const fs::path& path) {
  if (has_splits_or_classes(path)) {
    return path;
  }
  Paths inner = subfolders_with_images(path);
  if (inner.size() == 1 && !holds_image(path)) {
    inner = {innermost(inner[0])};
  }
  std::erase_if(inner, [](const fs::path& folder) { return !has_splits_or_classes(folder); });
  return inner.size() == 1 ? std::optional(inner[0]) : std::nullopt;
}

}  // namespace millrace::experiments::formats
