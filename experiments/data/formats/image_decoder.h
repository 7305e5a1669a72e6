#pragma once

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "experiments/data/formats/image_file.h"

namespace millrace::experiments::formats {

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

/// One image in one format. Errors are InvalidArgument, thrown from the C library's error callback,
/// which must not return; its state is freed by the decoder's destructor.
class ImageDecoder {
 public:
  ImageDecoder() = default;
  virtual ~ImageDecoder() = default;
  ImageDecoder(const ImageDecoder&) = delete;
  ImageDecoder& operator=(const ImageDecoder&) = delete;
  ImageDecoder(ImageDecoder&&) = delete;
  ImageDecoder& operator=(ImageDecoder&&) = delete;

  virtual ImageShape read_header(std::FILE* file) = 0;
  /// After `read_header`. Writes in the order [row, column, channel].
  virtual void read_pixels(std::uint16_t* pixels) = 0;

  /// After `read_header`. The pixels have yet to be turned by it.
  [[nodiscard]] const std::string& exif() const { return exif_; }

 protected:
  void set_exif(std::string_view exif) { exif_ = exif; }

 private:
  std::string exif_;
};

/// `origin` is for error messages.
std::unique_ptr<ImageDecoder> make_png_decoder(const std::filesystem::path& origin);
std::unique_ptr<ImageDecoder> make_jpeg_decoder(const std::filesystem::path& origin);
/// For BMP, GIF, PNM, TIFF and WebP.
std::unique_ptr<ImageDecoder> make_leptonica_decoder(const std::filesystem::path& origin);

}  // namespace millrace::experiments::formats
