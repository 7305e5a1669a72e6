#include <algorithm>
#include <array>
#include <cmath>

#include "experiments/data/formats/image_dataset.h"
#include "experiments/data/formats/random.h"

namespace millrace::experiments {
namespace {

constexpr int kCanvasSide = 32;
constexpr std::size_t kColours = 3;
constexpr SampleCounts kAvailable{.train = 32'000, .test = 2'000};

struct Point {
  double x;
  double y;
};

double length(double x, double y) { return std::sqrt((x * x) + (y * y)); }

/// A figure of radius about 1, as the distance from a point to its edge: negative inside.
using Figure = double (*)(Point);

double box(Point p, double half_width, double half_height) {
  return std::max(std::abs(p.x) - half_width, std::abs(p.y) - half_height);
}
double outline(double distance) { return std::abs(distance + 0.14) - 0.14; }

double disc(Point p) { return length(p.x, p.y) - 0.9; }
double ring(Point p) { return outline(disc(p)); }
double square(Point p) { return box(p, 0.75, 0.75); }
double frame(Point p) { return outline(square(p)); }
double triangle(Point p) { return std::max(-p.y, (0.866 * std::abs(p.x)) + (0.5 * p.y)) - 0.52; }
double bar(Point p) { return box(p, 1, 0.22); }
double cross(Point p) { return std::min(bar(p), bar({p.y, p.x})); }
double corner(Point p) { return std::max(square(p), -square({p.x - 0.44, p.y - 0.44})); }
double crescent(Point p) { return std::max(disc(p), 0.75 - length(p.x - 0.4, p.y)); }
double two_dots(Point p) { return length(std::abs(p.x) - 0.62, p.y) - 0.38; }

/// By label.
constexpr std::array<Figure, 10> kFigures{disc, ring,  square, frame,    triangle,
                                          bar,  cross, corner, crescent, two_dots};

using Colour = std::array<double, kColours>;
using Canvas = std::array<std::array<Colour, kCanvasSide>, kCanvasSide>;

Colour random_colour(Random& random, double darkest, double brightest) {
  Colour colour{};
  for (double& channel : colour) {
    channel = random.between(darkest, brightest);
  }
  return colour;
}

/// Drawn by rejection, because sin and cos are not rounded alike in every C library.
Point random_direction(Random& random) {
  while (true) {
    const Point p{random.between(-1, 1), random.between(-1, 1)};
    if (const double radius = length(p.x, p.y); radius > 0.1 && radius <= 1) {
      return {p.x / radius, p.y / radius};
    }
  }
}

void blend(Colour& pixel, const Colour& colour, double opacity) {
  for (std::size_t channel = 0; channel < kColours; ++channel) {
    pixel[channel] += opacity * (colour[channel] - pixel[channel]);
  }
}

/// A dark gradient at a random angle.
Canvas random_background(Random& random) {
  const Colour from = random_colour(random, 0, 0.4);
  const Colour to = random_colour(random, 0, 0.4);
  const Point axis = random_direction(random);
  Canvas canvas;
  for (int y = 0; y < kCanvasSide; ++y) {
    for (int x = 0; x < kCanvasSide; ++x) {
      const double along =
          (axis.x * (x - (kCanvasSide / 2.0))) + (axis.y * (y - (kCanvasSide / 2.0)));
      canvas[y][x] = from;
      blend(canvas[y][x], to, 0.5 + (along / kCanvasSide));
    }
  }
  return canvas;
}

/// Paints `figure` with smooth edges, in a bright colour, at a random angle and place.
void paint(Canvas& canvas, Figure figure, double radius, Random& random) {
  const Point centre{random.between(radius, kCanvasSide - 1 - radius),
                     random.between(radius, kCanvasSide - 1 - radius)};
  const Point axis = random_direction(random);
  const Colour colour = random_colour(random, 0.4, 1);

  const double reach = (1.2 * radius) + 1;
  const auto pixel_at = [](double at) {
    return std::clamp(static_cast<int>(at), 0, kCanvasSide - 1);
  };
  for (int y = pixel_at(centre.y - reach); y <= pixel_at(centre.y + reach); ++y) {
    for (int x = pixel_at(centre.x - reach); x <= pixel_at(centre.x + reach); ++x) {
      const Point offset{(x - centre.x) / radius, (y - centre.y) / radius};
      const double distance = figure(
          {(axis.x * offset.x) + (axis.y * offset.y), (axis.x * offset.y) - (axis.y * offset.x)});
      blend(canvas[y][x], colour, std::clamp(0.5 - (distance * radius), 0.0, 1.0));
    }
  }
}

void append_image(Images& images, Random random) {
  const std::uint64_t label = random.below(kFigures.size());
  Canvas canvas = random_background(random);
  for (std::uint64_t clutter = random.below(4); clutter > 0; --clutter) {
    const Figure speck = random.below(2) == 0 ? disc : bar;
    paint(canvas, speck, random.between(1.2, 2.5), random);
  }
  paint(canvas, kFigures[label], random.between(8, 12), random);

  images.labels.push_back(static_cast<std::int64_t>(label));
  for (std::size_t channel = 0; channel < kColours; ++channel) {
    for (const auto& row : canvas) {
      for (const Colour& pixel : row) {
        const double noisy = pixel[channel] + random.between(-0.06, 0.06);
        images.pixels.push_back(static_cast<std::uint8_t>(255 * std::clamp(noisy, 0.0, 1.0)));
      }
    }
  }
}

Images make_split(std::uint64_t split, std::int64_t count) {
  Images images{.channels = kColours, .height = kCanvasSide, .width = kCanvasSide};
  images.pixels.reserve(static_cast<std::size_t>(count) * kColours * kCanvasSide * kCanvasSide);
  for (std::int64_t index = 0; index < count; ++index) {
    append_image(images, Random(split, static_cast<std::uint64_t>(index)));
  }
  return images;
}

}  // namespace

ImageDataset make_shapes(const SampleLimits& limits) {
  const SampleCounts counts = apply_limits(limits, kAvailable);
  return {.name = "shapes",
          .synthetic = true,
          .classes = std::ssize(kFigures),
          .train = make_split(/*split=*/0, counts.train),
          .test = make_split(/*split=*/1, counts.test)};
}

}  // namespace millrace::experiments
