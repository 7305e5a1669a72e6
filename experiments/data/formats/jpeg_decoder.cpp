#include "experiments/data/formats/image_decoder.h"
// After <cstdio>, which it needs.
#include <jpeglib.h>
// After jpeglib.h, whose settings number the messages.
#include <fmt/format.h>
#include <jerror.h>

#include <array>
#include <limits>
#include <utility>
#include <vector>

#include "experiments/data/formats/limits.h"

namespace millrace::experiments::formats {
namespace {

class JpegDecoder : public ImageDecoder {
 public:
  explicit JpegDecoder(std::filesystem::path origin) : origin_(std::move(origin)) {
    jpeg_.err = jpeg_std_error(&errors_);
    jpeg_.client_data = this;
    errors_.error_exit = fail;
    errors_.emit_message = fail_if_pixels_are_lost;
    jpeg_create_decompress(&jpeg_);
  }
  ~JpegDecoder() override { jpeg_destroy_decompress(&jpeg_); }

  ImageShape read_header(std::FILE* file) override {
    jpeg_stdio_src(&jpeg_, file);
    jpeg_save_markers(&jpeg_, JPEG_APP0 + 1, std::numeric_limits<std::uint16_t>::max());
    jpeg_read_header(&jpeg_, TRUE);
    for (const auto* marker = jpeg_.marker_list; marker != nullptr; marker = marker->next) {
      const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
      if (data.starts_with("Exif") && exif().empty()) {
        set_exif(data);
      }
    }
    if (jpeg_.out_color_space != JCS_GRAYSCALE && jpeg_.out_color_space != JCS_CMYK) {
      jpeg_.out_color_space = JCS_RGB;
    }
    return {jpeg_.out_color_space == JCS_GRAYSCALE ? 1 : 3, jpeg_.image_height, jpeg_.image_width};
  }

  void read_pixels(std::uint16_t* pixels) override {
    jpeg_start_decompress(&jpeg_);
    std::vector<JSAMPLE> row(std::size_t{jpeg_.output_width} * jpeg_.output_components);
    while (jpeg_.output_scanline < jpeg_.output_height) {
      JSAMPROW start = row.data();
      jpeg_read_scanlines(&jpeg_, &start, 1);
      pixels = jpeg_.out_color_space == JCS_CMYK ? copy_as_rgb(row, pixels)
                                                 : std::copy(row.begin(), row.end(), pixels);
    }
  }

 private:
  /// JPEG files store each ink inverted, as Photoshop began to.
  static std::uint16_t* copy_as_rgb(const std::vector<JSAMPLE>& cmyk, std::uint16_t* rgb) {
    for (std::size_t i = 0; i < cmyk.size(); i += 4) {
      for (std::size_t ink = 0; ink < 3; ++ink) {
        *rgb++ = static_cast<std::uint8_t>(((cmyk[i + ink] * cmyk[i + 3]) + 127) / 255);
      }
    }
    return rgb;
  }

  [[noreturn]] static void fail(j_common_ptr jpeg) {
    std::array<char, JMSG_LENGTH_MAX> message{};
    jpeg->err->format_message(jpeg, message.data());
    refuse(static_cast<JpegDecoder*>(jpeg->client_data)->origin_,
           fmt::format("is a cut-off or damaged JPEG image ({})", message.data()));
  }

  /// libjpeg only warns about these, and fills the rest of the image with grey.
  static void fail_if_pixels_are_lost(j_common_ptr jpeg, int /*level*/) {
    const int code = jpeg->err->msg_code;
    if (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE ||
        code == JWRN_MUST_RESYNC) {
      fail(jpeg);
    }
  }

  std::filesystem::path origin_;
  jpeg_error_mgr errors_{};
  jpeg_decompress_struct jpeg_{};
};

}  // namespace

std::unique_ptr<ImageDecoder> make_jpeg_decoder(const std::filesystem::path& origin) {
  return std::make_unique<JpegDecoder>(origin);
}

}  // namespace millrace::experiments::formats
