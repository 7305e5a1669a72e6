#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace millrace::experiments::datasets {

inline constexpr std::size_t kOrientationTag = 0x0112;

/// Where the low byte of a tag's 16-bit value is, in the first directory of a TIFF file or of EXIF
/// data, which has the same layout.
std::optional<std::size_t> place_of_tag(std::string_view tiff, std::size_t tag);

/// How to get from a place in the upright image to that in the stored one, in this order.
struct Orientation {
  bool transposes = false;
  bool flips_rows = false;
  bool flips_columns = false;
};

/// From EXIF data, with or without its "Exif" mark. Upright unless that says otherwise.
Orientation orientation_in(std::string_view exif);

/// The EXIF data in a WebP file; empty for any other.
std::string_view exif_of_webp(std::string_view file);

}  // namespace millrace::experiments::datasets
