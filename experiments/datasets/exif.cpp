#include "experiments/datasets/exif.h"

#include <algorithm>

namespace millrace::experiments::datasets {
namespace {

/// 0 beyond the end.
std::size_t number_at(std::string_view data, std::size_t start, std::size_t bytes,
                      bool big_endian) {
  std::size_t number = 0;
  for (std::size_t i = 0; i < bytes && start + bytes <= data.size(); ++i) {
    number =
        (number << 8U) | static_cast<std::uint8_t>(data[start + (big_endian ? i : bytes - 1 - i)]);
  }
  return number;
}

}  // namespace

Orientation orientation_in(std::string_view exif) {
  constexpr std::string_view kMark("Exif\0\0", 6);
  constexpr std::size_t kOrientationTag = 0x0112;
  constexpr std::size_t kEntryBytes = 12;
  exif.remove_prefix(exif.starts_with(kMark) ? kMark.size() : 0);
  const auto read = [&](std::size_t start, std::size_t bytes) {
    return number_at(exif, start, bytes, exif.starts_with("MM"));
  };
  const std::size_t directory = read(4, 4);
  for (std::size_t entry = 0; entry < read(directory, 2); ++entry) {
    if (const std::size_t start = directory + 2 + (entry * kEntryBytes);
        read(start, 2) == kOrientationTag) {
      const std::size_t value = read(start + 8, 2);
      return {.transposes = value >= 5 && value <= 8,
              .flips_rows = value == 3 || value == 4 || value == 6 || value == 7,
              .flips_columns = value == 2 || value == 3 || value == 7 || value == 8};
    }
  }
  return {};
}

std::string_view exif_of_webp(std::string_view file) {
  for (std::size_t chunk = 12; file.starts_with("RIFF") && chunk + 8 <= file.size();) {
    const std::size_t bytes = number_at(file, chunk + 4, 4, /*big_endian=*/false);
    if (file.substr(chunk, 4) == "EXIF") {
      return file.substr(chunk + 8, bytes);
    }
    chunk += 8 + bytes + (bytes % 2);
  }
  return {};
}

}  // namespace millrace::experiments::datasets
