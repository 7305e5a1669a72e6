#include "experiments/data/formats/class_folders.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <functional>
#include <optional>
#include <utility>

#include "experiments/data/formats/limits.h"
#include "experiments/data/formats/splits.h"
#include "experiments/text.h"

namespace millrace::experiments::formats {
namespace {

namespace fs = std::filesystem;

bool is_hidden(const fs::path& path) {
  const std::string name = path.filename().string();
  return name.starts_with('.') || name == "__MACOSX";
}

/// A link that leads nowhere is neither a file nor a folder, and no error.
fs::file_type type_of(const fs::directory_entry& entry) {
  std::error_code ignored;
  return entry.status(ignored).type();
}

bool has_extension(const fs::path& path, std::initializer_list<std::string_view> extensions) {
  return std::ranges::count(extensions, lower_case(path.extension().string())) > 0;
}

/// By torchvision's list. A link that leads nowhere counts, and is refused when it is read.
bool is_image(const fs::directory_entry& entry) {
  // macOS keeps each file's attributes in one of the same name, after "._".
  return has_extension(entry.path(), {".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif",
                                      ".tiff", ".webp"}) &&
         !entry.path().filename().string().starts_with("._") &&
         type_of(entry) != fs::file_type::directory;
}

bool is_other_picture(const fs::path& path) {
  return has_extension(path, {".avif", ".dcm", ".exr", ".gif", ".heic", ".heif", ".jfif", ".jp2",
                              ".jpe", ".jxl", ".pbm", ".pnm", ".svg", ".tga"});
}

/// Calls `visit` with each file and hidden folder, until that returns true. `above` are the folders
/// on the way here, to which a link may lead back.
bool walk(const fs::path& folder, const std::function<bool(const fs::directory_entry&)>& visit,
          std::vector<fs::path> above = {}) {
  const fs::path place = fs::canonical(folder);
  if (std::ranges::count(above, place) > 0) {
    return false;
  }
  above.push_back(place);
  return std::ranges::any_of(fs::directory_iterator(folder), [&](const fs::directory_entry& entry) {
    return type_of(entry) == fs::file_type::directory && !is_hidden(entry.path())
               ? walk(entry.path(), visit, above)
               : visit(entry);
  });
}

/// A link from a class to the folder of all classes would give it the others' images.
std::vector<fs::path> parent_of(const fs::path& folder) {
  return {fs::canonical(fs::absolute(folder).parent_path())};
}

std::optional<std::int64_t> number_at_end(const fs::path& path) {
  const std::string stem = path.stem().string();
  const char* digits = stem.data() + (stem.find_last_not_of("0123456789") + 1);
  std::uint32_t number = 0;
  if (std::from_chars(digits, stem.data() + stem.size(), number).ec != std::errc()) {
    return std::nullopt;
  }
  return number;
}

/// Nothing unless the files' names end in consecutive numbers.
std::optional<std::vector<LabelledFile>> in_numbered_order(const std::vector<LabelledFile>& files) {
  std::map<std::int64_t, const LabelledFile*> numbered;
  for (const LabelledFile& file : files) {
    const auto number = number_at_end(file.path);
    if (!number || !numbered.emplace(*number, &file).second) {
      return std::nullopt;
    }
  }
  if (files.empty() || numbered.rbegin()->first - numbered.begin()->first >= std::ssize(files)) {
    return std::nullopt;
  }
  std::vector<LabelledFile> ordered;
  for (const auto& [number, file] : numbered) {
    ordered.push_back(*file);
  }
  return ordered;
}

}  // namespace

std::vector<fs::path> subfolders(const fs::path& folder) {
  std::vector<fs::path> folders;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (!is_hidden(entry.path()) && type_of(entry) == fs::file_type::directory) {
      folders.push_back(entry.path());
    }
  }
  std::ranges::sort(folders);
  return folders;
}

bool holds_image(const fs::path& folder) {
  // A folder that is closed to the user, such as lost+found, must not stop a search.
  std::error_code ignored;
  return std::any_of(fs::directory_iterator(folder, ignored), fs::directory_iterator(), is_image);
}

std::vector<fs::path> subfolders_with_images(const fs::path& folder) {
  std::vector<fs::path> folders = subfolders(folder);
  std::erase_if(folders, [](const fs::path& each) {
    return ::access(each.c_str(), R_OK | X_OK) != 0 || !walk(each, is_image, parent_of(each));
  });
  return folders;
}

std::vector<fs::path> images_under(const fs::path& folder, std::vector<fs::path>& left_out) {
  std::vector<fs::path> images;
  const auto sort_out = [&](const fs::directory_entry& entry) {
    if (is_image(entry)) {
      images.push_back(entry.path());
    } else if (!is_hidden(entry.path()) || holds_image(entry.path())) {
      left_out.push_back(entry.path());
    }
    return false;
  };
  walk(folder, sort_out, parent_of(fs::canonical(folder)));
  std::ranges::sort(images, {}, &fs::path::native);
  return images;
}

ClassFolders list_classes(const fs::path& folder, std::vector<fs::path>& left_out) {
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (!is_hidden(entry.path()) && type_of(entry) == fs::file_type::not_found) {
      refuse(entry.path(), "is a link that leads nowhere, and may be a class; mend or remove it");
    }
    if (is_image(entry) || (is_hidden(entry.path()) && holds_image(entry.path()))) {
      left_out.push_back(entry.path());
    }
  }
  ClassFolders classes;
  for (const fs::path& each : subfolders(folder)) {
    std::vector<fs::path> others;
    if (std::vector<fs::path> images = images_under(each, others); !images.empty()) {
      classes[each.filename().string()] = std::move(images);
    } else if (const auto other = std::ranges::find_if(others, is_other_picture);
               other != others.end()) {
      refuse(each, fmt::format("has no image that can be read, only such as {}; convert them to "
                               "PNG or JPEG",
                               other->filename().string()));
    } else {
      others = {each};
    }
    left_out.insert(left_out.end(), others.begin(), others.end());
  }
  return classes;
}

std::vector<LabelledFile> in_sample_order(const ClassFolders& split,
                                          const std::vector<std::string>& classes) {
  std::vector<LabelledFile> files;
  for (const auto& [name, images] : split) {
    const auto found = std::ranges::find(classes, name);
    if (found == classes.end()) {
      refuse(images.front(),
             fmt::format("is of the class '{}', which has no training images", name));
    }
    for (const fs::path& image : images) {
      files.push_back({image, found - classes.begin()});
    }
  }
  if (auto numbered = in_numbered_order(files)) {
    return *std::move(numbered);
  }
  std::vector<LabelledFile> ordered;
  for (const std::int64_t sample : in_turns(labels_of(files))) {
    ordered.push_back(std::move(files[sample]));
  }
  return ordered;
}

std::vector<std::int64_t> labels_of(const std::vector<LabelledFile>& files) {
  std::vector<std::int64_t> labels;
  std::ranges::transform(files, std::back_inserter(labels), &LabelledFile::label);
  return labels;
}

}  // namespace millrace::experiments::formats
