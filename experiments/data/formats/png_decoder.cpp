#include <fmt/format.h>
#include <png.h>

#include <algorithm>
#include <array>
#include <new>
#include <utility>
#include <vector>

#include "experiments/data/formats/image_decoder.h"
#include "experiments/data/formats/limits.h"

namespace millrace::experiments::formats {
namespace {

class PngDecoder : public ImageDecoder {
 public:
  explicit PngDecoder(std::filesystem::path origin)
      : origin_(std::move(origin)),
        png_(png_create_read_struct(PNG_LIBPNG_VER_STRING, this, fail, ignore_warning)),
        info_(png_create_info_struct(png_)) {
    if (info_ == nullptr) {
      throw std::bad_alloc();
    }
  }
  ~PngDecoder() override { png_destroy_read_struct(&png_, &info_, nullptr); }

  ImageShape read_header(std::FILE* file) override {
    png_init_io(png_, file);
    // Skips text and colour profiles, which are compressed and can be huge.
    png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
    constexpr std::array<png_byte, 5> kExifChunk{"eXIf"};
    png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_AS_DEFAULT, kExifChunk.data(), 1);
    png_read_info(png_, info_);
    png_uint_32 exif_bytes = 0;
    png_bytep exif = nullptr;
    png_get_eXIf_1(png_, info_, &exif_bytes, &exif);
    set_exif({reinterpret_cast<const char*>(exif), exif_bytes});
    png_set_expand(png_);
    png_set_strip_alpha(png_);
    passes_ = png_set_interlace_handling(png_);
    png_read_update_info(png_, info_);
    return {png_get_channels(png_, info_), png_get_image_height(png_, info_),
            png_get_image_width(png_, info_), is_deep()};
  }

  void read_pixels(std::uint16_t* pixels) override {
    const std::size_t row_bytes = png_get_rowbytes(png_, info_);
    std::vector<png_byte> bytes(row_bytes * png_get_image_height(png_, info_));
    for (int pass = 0; pass < passes_; ++pass) {
      for (std::size_t start = 0; start < bytes.size(); start += row_bytes) {
        png_read_row(png_, &bytes[start], nullptr);
      }
    }
    if (!is_deep()) {
      std::ranges::copy(bytes, pixels);
      return;
    }
    for (std::size_t i = 0; i < bytes.size(); i += 2) {
      *pixels++ = png_get_uint_16(&bytes[i]);
    }
  }

 private:
  [[nodiscard]] bool is_deep() const { return png_get_bit_depth(png_, info_) == 16; }

  [[noreturn]] static void fail(png_structp png, const char* message) {
    refuse(static_cast<PngDecoder*>(png_get_error_ptr(png))->origin_,
           fmt::format("is a cut-off or damaged PNG image ({})", message));
  }
  static void ignore_warning(png_structp /*png*/, const char* /*message*/) {}

  std::filesystem::path origin_;
  png_structp png_;
  png_infop info_;
  int passes_ = 1;
};

}  // namespace

std::unique_ptr<ImageDecoder> make_png_decoder(const std::filesystem::path& origin) {
  return std::make_unique<PngDecoder>(origin);
}

}  // namespace millrace::experiments::formats
