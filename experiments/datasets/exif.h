#pragma once

#include <cstdint>
#include <string_view>

namespace millrace::experiments::datasets {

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
