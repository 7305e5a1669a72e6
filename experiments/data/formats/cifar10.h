#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>

#include "experiments/data/formats/image_dataset.h"

namespace millrace::experiments::formats {

inline constexpr std::int64_t kCifarClasses = 10;
inline constexpr std::int64_t kCifarBatchRecords = 10'000;

inline Images no_cifar_images() { return {.channels = 3, .height = 32, .width = 32}; }

// Each appends the first `count` images of one of CIFAR-10's files, or throws InvalidArgument,
// naming `origin`.

/// The format has no header, so a file with fewer images counts as cut off.
void append_binary_batch(std::string_view bytes, const std::filesystem::path& origin,
                         std::int64_t count, Images& images);
/// A whole pickle with fewer images gives those that it has.
void append_python_batch(std::string_view bytes, const std::filesystem::path& origin,
                         std::int64_t count, Images& images);

/// The folder of batch files or the archive, at or just below `path`. Any file counts as an
/// archive.
std::optional<std::filesystem::path> find_cifar10(const std::filesystem::path& path);

/// Reads either layout from what `find_cifar10` found. Images that the request leaves out need not
/// be there.
ImageDataset read_cifar10(const std::filesystem::path& place, const DataRequest& request);

}  // namespace millrace::experiments::formats
