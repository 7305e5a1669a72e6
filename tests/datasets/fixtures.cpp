#include "tests/datasets/fixtures.h"

#include <cstdio>
// After <cstdio>, which jpeglib.h needs.
#include <fmt/format.h>
#include <jpeglib.h>
#include <zlib.h>

#include <cstdlib>
#include <numeric>

#include "experiments/data/formats/random.h"

namespace millrace::experiments::fixtures {
namespace {

using namespace std::string_literals;

std::string little_endian(std::uint64_t number, int width) {
  std::string bytes;
  for (int i = 0; i < width; ++i) {
    bytes += static_cast<char>(number >> (8 * i));
  }
  return bytes;
}

std::string big_endian(std::uint32_t number) {
  const std::string bytes = little_endian(number, 4);
  return {bytes.rbegin(), bytes.rend()};
}

std::string pixel_bytes(const Images& images) {
  return {reinterpret_cast<const char*>(images.pixels.data()), images.pixels.size()};
}

std::string deflated(std::string bytes, int window_bits) {
  z_stream stream{};
  deflateInit2(&stream, Z_BEST_SPEED, Z_DEFLATED, window_bits, 8, Z_DEFAULT_STRATEGY);
  std::string packed(deflateBound(&stream, bytes.size()), '\0');
  stream.next_in = reinterpret_cast<Bytef*>(bytes.data());
  stream.avail_in = bytes.size();
  stream.next_out = reinterpret_cast<Bytef*>(packed.data());
  stream.avail_out = packed.size();
  deflate(&stream, Z_FINISH);
  packed.resize(stream.total_out);
  deflateEnd(&stream);
  return packed;
}

std::string png_chunk(const std::string& type, const std::string& content) {
  const std::string body = type + content;
  return big_endian(content.size()) + body +
         big_endian(crc32(0, reinterpret_cast<const Bytef*>(body.data()), body.size()));
}

}  // namespace

Images random_images(std::int64_t count, std::int64_t channels, std::int64_t side, int seed) {
  Random random(seed, 0);
  Images images{channels, side, side, std::vector<std::uint8_t>(count * channels * side * side)};
  for (std::uint8_t& pixel : images.pixels) {
    pixel = random.below(256);
  }
  for (std::int64_t i = 0; i < count; ++i) {
    images.labels.push_back(i < 10 ? i : static_cast<std::int64_t>(random.below(10)));
  }
  return images;
}

Images slice(const Images& images, std::int64_t first, std::int64_t count) {
  const std::int64_t bytes = images.channels * images.height * images.width;
  const auto pixels = images.pixels.begin() + (first * bytes);
  const auto labels = images.labels.begin() + first;
  return {images.channels,
          images.height,
          images.width,
          {pixels, pixels + (count * bytes)},
          {labels, labels + count}};
}

std::string binary_batch(const Images& images) {
  std::string bytes;
  for (std::int64_t i = 0; i < images.size(); ++i) {
    bytes += static_cast<char>(images.labels[i]) + pixel_bytes(slice(images, i, 1));
  }
  return bytes;
}

std::string python_batch(const Images& images) {
  std::string labels;
  for (const std::int64_t label : images.labels) {
    labels += "K" + little_endian(label, 1);
  }
  return "\x80\x02}q\x01(U\x04"
         "dataq\x02"
         "cnumpy.core.multiarray\n_reconstruct\nq\x03"
         "cnumpy\nndarray\nq\x04K\x00\x85U\x01"
         "b\x87Rq\x05(K\x01M"s +
         little_endian(images.size(), 2) +
         "M\x00\x0c\x86"
         "cnumpy\ndtype\nq\x06U\x02u1K\x00K\x01\x87Rq\x07"
         "(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T"s +
         little_endian(images.pixels.size(), 4) + pixel_bytes(images) +
         "tbU\x06labelsq\x08]q\x09(" + labels + "eu.";
}

std::string idx(const std::vector<std::uint32_t>& shape, const std::string& content) {
  std::string bytes = big_endian(0x800 + shape.size());
  for (const std::uint32_t size : shape) {
    bytes += big_endian(size);
  }
  return bytes + content;
}

std::string idx_images(const Images& images) {
  const std::vector shape{images.size(), images.height, images.width};
  return idx({shape.begin(), shape.end()}, pixel_bytes(images));
}

std::string idx_labels(const Images& images) {
  return idx({static_cast<std::uint32_t>(images.size())},
             {images.labels.begin(), images.labels.end()});
}

std::string gzip(const std::string& bytes) {
  constexpr int kWithGzipHeader = 16;
  return deflated(bytes, MAX_WBITS + kWithGzipHeader);
}

std::string tar(const std::vector<TarMember>& members) {
  constexpr std::size_t kBlock = 512;
  std::string bytes;
  for (const TarMember& member : members) {
    std::string header(kBlock, '\0');
    const auto put = [&](std::size_t offset, const std::string& field) {
      header.replace(offset, field.size(), field);
    };
    put(0, member.name);
    put(100, "0000644");
    put(124, fmt::format("{:011o}", member.claimed_size < 0 ? std::ssize(member.content)
                                                            : member.claimed_size));
    put(148, "        ");
    put(156, member.link.empty() ? "0" : "2" + member.link);
    put(257, "ustar\0"s + "00");
    put(148, fmt::format("{:06o}", std::accumulate(header.begin(), header.end(), 0)) + '\0');
    bytes += header + member.content;
    bytes.append(-bytes.size() % kBlock, '\0');
  }
  return bytes.append(2 * kBlock, '\0');
}

std::string png(const Png& image) {
  std::string rows;
  for (const std::string& row : image.rows) {
    rows += '\0' + row;
  }
  const std::string header = big_endian(image.width) + big_endian(image.height) +
                             static_cast<char>(image.bits) + static_cast<char>(image.colour) +
                             "\0\0\0"s;
  return "\x89PNG\r\n\x1a\n" + png_chunk("IHDR", header) +
         (image.palette.empty() ? "" : png_chunk("PLTE", image.palette)) +
         (image.transparency.empty() ? "" : png_chunk("tRNS", image.transparency)) +
         png_chunk("IDAT", deflated(rows, MAX_WBITS)) + png_chunk("IEND", "");
}

std::string png(const Images& images, std::int64_t index) {
  std::vector<std::string> rows(images.height);
  for (std::int64_t i = 0; i < images.height * images.width; ++i) {
    for (std::int64_t channel = 0; channel < images.channels; ++channel) {
      rows[i / images.width] +=
          static_cast<char>(images.plane(std::span(images.pixels), index, channel)[i]);
    }
  }
  return png({static_cast<std::uint32_t>(images.width), static_cast<std::uint32_t>(images.height),
              images.channels == 1 ? PngColour::grey : PngColour::rgb, rows});
}

std::string jpeg(int side, const std::vector<std::uint8_t>& colour) {
  jpeg_error_mgr errors{};
  jpeg_compress_struct encoder{};
  encoder.err = jpeg_std_error(&errors);
  jpeg_create_compress(&encoder);
  unsigned char* buffer = nullptr;
  unsigned long size = 0;
  jpeg_mem_dest(&encoder, &buffer, &size);
  encoder.image_width = encoder.image_height = side;
  encoder.input_components = static_cast<int>(colour.size());
  encoder.in_color_space = colour.size() == 1   ? JCS_GRAYSCALE
                           : colour.size() == 3 ? JCS_RGB
                                                : JCS_CMYK;
  jpeg_set_defaults(&encoder);
  jpeg_set_quality(&encoder, 100, TRUE);
  jpeg_start_compress(&encoder, TRUE);
  std::vector<JSAMPLE> row;
  for (int x = 0; x < side; ++x) {
    row.insert(row.end(), colour.begin(), colour.end());
  }
  for (JSAMPROW start = row.data(); encoder.next_scanline < encoder.image_height;) {
    jpeg_write_scanlines(&encoder, &start, 1);
  }
  jpeg_finish_compress(&encoder);
  jpeg_destroy_compress(&encoder);
  std::string bytes(reinterpret_cast<const char*>(buffer), size);
  std::free(buffer);
  return bytes;
}

}  // namespace millrace::experiments::fixtures
