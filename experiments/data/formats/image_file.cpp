#include "experiments/data/formats/image_file.h"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "experiments/data/formats/image_decoder.h"
#include "experiments/data/formats/limits.h"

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
