#include "experiments/data/formats/resize.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <utility>
#include <vector>

namespace millrace::experiments::formats {
namespace {

/// The neighbouring source pixels that make one pixel of a resized line.
struct Taps {
  std::int64_t first;
  std::vector<double> weights{};
};

std::vector<Taps> triangle_filter(std::int64_t from, std::int64_t to) {
  const double scale = static_cast<double>(from) / static_cast<double>(to);
  const double reach = std::max(scale, 1.0);
  std::vector<Taps> filter;
  for (std::int64_t i = 0; i < to; ++i) {
    const double centre = ((static_cast<double>(i) + 0.5) * scale) - 0.5;
    Taps taps{.first = std::max<std::int64_t>(std::llround(std::ceil(centre - reach)), 0)};
    double sum = 0;
    const std::int64_t end = std::min<std::int64_t>(std::llround(std::ceil(centre + reach)), from);
    for (std::int64_t at = taps.first; at < end; ++at) {
      sum += taps.weights.emplace_back(1 - (std::abs(static_cast<double>(at) - centre) / reach));
    }
    for (double& weight : taps.weights) {
      weight /= sum;
    }
    filter.push_back(std::move(taps));
  }
  return filter;
}

template <class From, class To>
void append_filtered(std::span<const From> plane, std::int64_t width, const std::vector<Taps>& rows,
                     const std::vector<Taps>& columns, std::vector<To>& pixels) {
  std::vector<double> line(width);
  for (const Taps& row : rows) {
    std::ranges::fill(line, 0);
    for (std::int64_t y = row.first; const double weight : row.weights) {
      const auto source = plane.subspan(y++ * width, width);
      for (std::int64_t x = 0; x < width; ++x) {
        line[x] += weight * source[x];
      }
    }
    for (const Taps& column : columns) {
      double value = 0;
      for (std::int64_t x = column.first; const double weight : column.weights) {
        value += weight * line[x++];
      }
      pixels.push_back(static_cast<To>(std::lround(value)));
    }
  }
}

Images resized(Images images, std::int64_t side) {
  const ImageShape shape{images.channels, images.height, images.width};
  Images result{images.channels, side, side, {}, std::move(images.labels)};
  const ImageShape square{images.channels, side, side};
  result.pixels.reserve(result.size() * square.values());
  for (std::int64_t i = 0; i < result.size(); ++i) {
    append_resized<std::uint8_t>(
        std::span(images.pixels).subspan(i * shape.values(), shape.values()), shape, square,
        result.pixels);
  }
  return result;
}

template <class Pixel>
std::vector<Pixel> with_other_channels(const Images& images, std::span<const Pixel> all) {
  std::vector<Pixel> pixels;
  for (std::int64_t image = 0; !all.empty() && image < images.size(); ++image) {
    const std::span<const Pixel> first = images.plane(all, image, 0);
    for (int copy = 0; images.channels == 1 && copy < 3; ++copy) {
      pixels.insert(pixels.end(), first.begin(), first.end());
    }
    for (std::size_t i = 0; images.channels == 3 && i < first.size(); ++i) {
      pixels.push_back(static_cast<Pixel>(std::lround((0.299 * first[i]) +
                                                      (0.587 * images.plane(all, image, 1)[i]) +
                                                      (0.114 * images.plane(all, image, 2)[i]))));
    }
  }
  return pixels;
}

}  // namespace

template <class From, class To>
void append_resized(std::span<const From> planes, const ImageShape& from, const ImageShape& to,
                    std::vector<To>& pixels) {
  const bool fits = from.height == to.height && from.width == to.width;
  const auto rows = fits ? std::vector<Taps>() : triangle_filter(from.height, to.height);
  const auto columns = fits ? std::vector<Taps>() : triangle_filter(from.width, to.width);
  const std::int64_t area = from.height * from.width;
  for (std::int64_t channel = 0; channel < to.channels; ++channel) {
    const auto plane = planes.subspan(from.channels == 1 ? 0 : channel * area, area);
    if (fits) {
      pixels.insert(pixels.end(), plane.begin(), plane.end());
    } else {
      append_filtered(plane, from.width, rows, columns, pixels);
    }
  }
}

template void append_resized(std::span<const std::uint16_t>, const ImageShape&, const ImageShape&,
                             std::vector<std::uint8_t>&);
template void append_resized(std::span<const std::uint16_t>, const ImageShape&, const ImageShape&,
                             std::vector<std::uint16_t>&);

void set_channels(Images& images, std::int64_t channels) {
  if (images.channels * channels != 3) {
    return;
  }
  if (images.fetch) {
    images.fetch = [fetch = images.fetch, channels](std::span<const std::int64_t> samples) {
      Images some = fetch(samples);
      set_channels(some, channels);
      return some;
    };
  }
  images.pixels = with_other_channels<std::uint8_t>(images, images.pixels);
  images.deep_pixels = with_other_channels<std::uint16_t>(images, images.deep_pixels);
  images.channels = channels;
}

void resize_dataset(ImageDataset& data, std::int64_t side, std::int64_t cache_bytes) {
  if (data.test.height == side && data.test.width == side) {
    return;
  }
  for (Images* split : {&data.train, &data.test}) {
    const auto original = std::make_shared<const Images>(std::move(*split));
    *split = {original->channels, side, side, {}, original->labels};
    split->fetch = [original, side](std::span<const std::int64_t> samples) {
      return resized(original->select(samples), side);
    };
    split->keep_within(cache_bytes);
  }
}

}  // namespace millrace::experiments::formats
