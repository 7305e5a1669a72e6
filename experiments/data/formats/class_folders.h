#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace millrace::experiments::formats {

/// Without the hidden ones, and sorted.
std::vector<std::filesystem::path> subfolders(const std::filesystem::path& folder);

/// Whether an image lies directly in `folder`.
bool holds_image(const std::filesystem::path& folder);

/// The subfolders with an image at any depth.
std::vector<std::filesystem::path> subfolders_with_images(const std::filesystem::path& folder);

/// At any depth and through links, sorted. Adds what it passes over to `left_out`.
std::vector<std::filesystem::path> images_under(const std::filesystem::path& folder,
                                                std::vector<std::filesystem::path>& left_out);

/// The image files by class, which is the name of their subfolder.
using ClassFolders = std::map<std::string, std::vector<std::filesystem::path>>;

/// A subfolder without images is no class. Throws InvalidArgument if it has pictures of a format
/// that is not read.
ClassFolders list_classes(const std::filesystem::path& folder,
                          std::vector<std::filesystem::path>& left_out);

struct LabelledFile {
  std::filesystem::path path;
  std::int64_t label;
};

/// The files of `split`, labelled by the place of their class in `classes`. Files that are numbered
/// through the whole split keep that order. Otherwise the classes take turns.
std::vector<LabelledFile> in_sample_order(const ClassFolders& split,
                                          const std::vector<std::string>& classes);

std::vector<std::int64_t> labels_of(const std::vector<LabelledFile>& files);

}  // namespace millrace::experiments::formats
