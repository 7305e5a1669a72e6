#pragma once

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "experiments/datasets/image_file.h"

namespace millrace::experiments::datasets {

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

}  // namespace millrace::experiments::datasets
