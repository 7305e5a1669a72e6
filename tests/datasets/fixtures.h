#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "experiments/data/formats/image_dataset.h"

// Writers for the formats under test. They share no code with the readers.

namespace millrace::experiments::fixtures {

/// Random pixels, and labels that begin with 0 to 9 and go on at random.
Images random_images(std::int64_t count, std::int64_t channels, std::int64_t side, int seed);
Images slice(const Images& images, std::int64_t first, std::int64_t count);

std::string binary_batch(const Images& images);
/// As Python 2 wrote the official files.
std::string python_batch(const Images& images);

std::string idx(const std::vector<std::uint32_t>& shape, const std::string& content);
std::string idx_images(const Images& images);
std::string idx_labels(const Images& images);

std::string gzip(const std::string& bytes);

struct TarMember {
  std::string name;
  std::string content{};
  /// In place of the content's size.
  std::int64_t claimed_size = -1;
  /// Makes it a symbolic link.
  std::string link{};
};
std::string tar(const std::vector<TarMember>& members);

enum class PngColour { grey = 0, rgb = 2, palette = 3, grey_alpha = 4, rgba = 6 };

struct Png {
  std::uint32_t width;
  std::uint32_t height;
  PngColour colour;
  /// The rows as the format stores them, without their filter bytes.
  std::vector<std::string> rows;
  int bits = 8;
  std::string palette{};
  std::string transparency{};
};
std::string png(const Png& image);
std::string png(const Images& images, std::int64_t index);

/// A square of one colour, which has 1, 3 (RGB) or 4 (inverted CMYK) components.
std::string jpeg(int side, const std::vector<std::uint8_t>& colour);

}  // namespace millrace::experiments::fixtures
