#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace millrace::experiments::formats {

struct ImageShape {
  /// 1 for grey, 3 for colour.
  std::int64_t channels = 0;
  std::int64_t height = 0;
  std::int64_t width = 0;
  /// Whether white is 65535, and not 255.
  bool is_deep = false;

  [[nodiscard]] std::int64_t values() const { return channels * height * width; }
  bool operator==(const ImageShape&) const = default;
};

// These tell formats apart by content, turn an image upright as its EXIF data says, and throw
// InvalidArgument.

ImageShape read_image_shape(const std::filesystem::path& path);

struct Image {
  ImageShape shape;
  /// In the order [channel, row, column].
  std::vector<std::uint16_t> pixels;
};

/// Drops alpha, and applies no colour profile.
Image read_image(const std::filesystem::path& path);

}  // namespace millrace::experiments::formats
