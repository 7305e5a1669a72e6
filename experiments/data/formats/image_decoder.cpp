#include "experiments/data/formats/image_decoder.h"

#include <algorithm>

namespace millrace::experiments::formats {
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

std::optional<std::size_t> place_of_tag(std::string_view tiff, std::size_t tag) {
  constexpr std::size_t kMagicNumber = 42;
  constexpr std::size_t kEntryBytes = 12;
  const bool big_endian = tiff.starts_with("MM");
  const auto read = [&](std::size_t start, std::size_t bytes) {
    return number_at(tiff, start, bytes, big_endian);
  };
  const std::size_t directory = read(4, 4);
  for (std::size_t entry = 0; read(2, 2) == kMagicNumber && entry < read(directory, 2); ++entry) {
    const std::size_t start = directory + 2 + (entry * kEntryBytes);
    if (start + kEntryBytes <= tiff.size() && read(start, 2) == tag && read(start + 4, 4) == 1) {
      return start + 8 + (big_endian ? 1 : 0);
    }
  }
  return std::nullopt;
}

Orientation orientation_in(std::string_view exif) {
  constexpr std::string_view kMark("Exif\0\0", 6);
  exif.remove_prefix(exif.starts_with(kMark) ? kMark.size() : 0);
  const std::optional<std::size_t> place = place_of_tag(exif, kOrientationTag);
  const int value = place ? static_cast<std::uint8_t>(exif[*place]) : 1;
  return {.transposes = value >= 5 && value <= 8,
          .flips_rows = value == 3 || value == 4 || value == 6 || value == 7,
          .flips_columns = value == 2 || value == 3 || value == 7 || value == 8};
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

}  // namespace millrace::experiments::formats
