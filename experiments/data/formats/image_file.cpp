#include "experiments/data/formats/image_file.h"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "experiments/data/formats/image_decoder.h"
#include "experiments/data/formats/limits.h"

namespace millrace::experiments::formats {
namespace {

struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};

struct OpenImage {
  std::unique_ptr<std::FILE, CloseFile> file;
  std::unique_ptr<ImageDecoder> decoder;
  /// As it is stored.
  ImageShape shape;
  Orientation orientation;
};

void check_claimed_shape(const std::filesystem::path& path, const ImageShape& shape, bool is_png) {
  const std::int64_t pixels = shape.height * shape.width;
  if (pixels > kMaxImagePixels) {
    refuse(path, fmt::format("claims {}x{} pixels, more than the limit of {} million", shape.width,
                             shape.height, kMaxImagePixels / 1'000'000));
  }
  // A PNG's pixels get their memory before the data shows whether they are there.
  if (is_png &&
      pixels > 8 * static_cast<std::int64_t>(std::filesystem::file_size(path)) * kMaxDeflateRatio) {
    refuse(path,
           fmt::format("claims {}x{} pixels, more than the file holds", shape.width, shape.height));
  }
}

OpenImage open_image(const std::filesystem::path& path) {
  OpenImage image;
  if (std::filesystem::is_other(path)) {
    refuse(path, "is not a regular file");
  }
  image.file.reset(std::fopen(path.c_str(), "rbe"));
  if (!image.file) {
    refuse(path, "cannot be read: " + std::generic_category().message(errno));
  }
  std::string start(4, '\0');
  start.resize(std::fread(start.data(), 1, start.size(), image.file.get()));
  std::fseek(image.file.get(), 0, SEEK_SET);
  const auto starts_with_any = [&](std::initializer_list<std::string_view> marks) {
    return std::ranges::any_of(marks,
                               [&](std::string_view mark) { return start.starts_with(mark); });
  };
  const bool is_png = start.starts_with('\x89');
  if (is_png) {
    image.decoder = make_png_decoder(path);
  } else if (start.starts_with('\xff')) {
    image.decoder = make_jpeg_decoder(path);
  } else if (starts_with_any({"BM", "GIF8", "II", "MM", "P", "RIFF"})) {
    image.decoder = make_leptonica_decoder(path);
  } else {
    refuse(path, start.empty() ? "is empty" : "is no PNG, JPEG, WebP, TIFF, BMP, PPM or GIF image");
  }
  image.shape = image.decoder->read_header(image.file.get());
  check_claimed_shape(path, image.shape, is_png);
  image.orientation = orientation_in(image.decoder->exif());
  return image;
}

ImageShape upright_shape(const OpenImage& image) {
  ImageShape shape = image.shape;
  if (image.orientation.transposes) {
    std::swap(shape.height, shape.width);
  }
  return shape;
}

}  // namespace

ImageShape read_image_shape(const std::filesystem::path& path) {
  return upright_shape(open_image(path));
}

Image read_image(const std::filesystem::path& path) {
  const OpenImage source = open_image(path);
  const ImageShape& shape = source.shape;
  std::vector<std::uint16_t> interleaved(shape.values());
  source.decoder->read_pixels(interleaved.data());

  // From one pixel of the upright image to the next, in the stored one.
  const auto [transposes, flips_rows, flips_columns] = source.orientation;
  std::int64_t down = shape.width * shape.channels * (flips_rows ? -1 : 1);
  std::int64_t right = shape.channels * (flips_columns ? -1 : 1);
  const std::int64_t corner = -(flips_rows ? down * (shape.height - 1) : 0) -
                              (flips_columns ? right * (shape.width - 1) : 0);
  if (transposes) {
    std::swap(down, right);
  }
  Image image{upright_shape(source), std::vector<std::uint16_t>(interleaved.size())};
  auto pixel = image.pixels.begin();
  for (std::int64_t channel = 0; channel < shape.channels; ++channel) {
    for (std::int64_t row = 0; row < image.shape.height; ++row) {
      for (std::int64_t column = 0; column < image.shape.width; ++column) {
        *pixel++ = interleaved[corner + (row * down) + (column * right) + channel];
      }
    }
  }
  return image;
}

}  // namespace millrace::experiments::formats
