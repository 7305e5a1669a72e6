#include "experiments/results/report/chart.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <set>

namespace millrace::experiments::report {
namespace {

/// Keeps a bound that is a multiple of the step from being rounded to the next one.
constexpr double kSlack = 1e-9;

/// 1, 2 or 5 times a power of ten, such that `range` holds at most six.
double round_step(double range) {
  const double power = std::pow(10, std::floor(std::log10(range / 6)));
  for (const double multiple : {1, 2, 5}) {
    if (range <= 6 * multiple * power) {
      return multiple * power;
    }
  }
  return 10 * power;
}

std::string tick_label(double value, double step) {
  if (step < 1e-5 || std::abs(value) >= 1e6) {
    return fmt::format("{:.6g}", value);
  }
  const int decimals = std::max(0, static_cast<int>(std::ceil(-std::log10(step) - kSlack)));
  return fmt::format("{:.{}f}", value, decimals);
}

Axis ticked_axis(double low, double high, double unit, const char* suffix, bool widen) {
  const double size = std::max(std::abs(low), std::abs(high));
  if (size < 1e-100) {
    low = 0;
    high = unit;
  } else if (high - low < 1e-4 * size) {
    low -= 0.05 * size;
    high += 0.05 * size;
  }
  const double step = round_step((high - low) / unit) * unit;
  Axis axis{.low = widen ? step * std::floor(low / step + kSlack) : low,
            .high = widen ? step * std::ceil(high / step - kSlack) : high};
  for (auto index = std::llround(std::ceil(axis.low / step - kSlack));
       index <= axis.high / step + kSlack; ++index) {
    const double value = index * step;
    axis.ticks.push_back(
        {value, index == 0 ? "0" : tick_label(value / unit, step / unit) + suffix});
  }
  return axis;
}

constexpr std::size_t kPathBuckets = 250;
constexpr std::size_t kMostMarkers = 40;
/// With more points than this, a marker shows only under the pointer.
constexpr std::size_t kMostVisibleMarkers = 16;

bool is_finite(const Point& point) { return std::isfinite(point.x) && std::isfinite(point.y); }

Html path_of(const Line& line, const Axis& x, const Axis& y) {
  std::string steps;
  bool is_drawing = false;
  for (const Point& point : thinned(line.points, kPathBuckets)) {
    if (is_finite(point)) {
      // Browsers drop a path with huge numbers. "h0" makes a dot of a point between two gaps.
      steps += fmt::format("{}{:.2f} {:.2f}{}", is_drawing ? 'L' : 'M', x.place(point.x),
                           100 - std::min(y.place(point.y), 1e4), is_drawing ? "" : "h0");
    }
    is_drawing = is_finite(point);
  }
  return html("<path class='{}' d='{}'><title>{}</title></path>\n", line.style, steps, line.name);
}

Html error_bars_of(const Line& line, const Axis& x, const Axis& y) {
  std::string steps;
  for (const Point& point : line.points) {
    if (is_finite(point) && point.error > 0) {
      steps +=
          fmt::format("M{:.2f} {:.2f}m-1 0h2m-1 0V{:.2f}m-1 0h2", x.place(point.x),
                      100 - y.place(point.y - point.error), 100 - y.place(point.y + point.error));
    }
  }
  return steps.empty() ? Html() : html("<path class='{} error' d='{}'/>\n", line.style, steps);
}

Html markers_of(const Line& line, const Dimension& x, const Dimension& y) {
  const std::size_t count = line.points.size();
  const std::size_t stride = (count + kMostMarkers - 1) / kMostMarkers;
  Html markers;
  // Ends on the last point, which is the result.
  for (std::size_t index = count == 0 ? 0 : (count - 1) % stride; index < count; index += stride) {
    const Point& point = line.points[index];
    if (is_finite(point) && y.axis.place(point.y) < 101) {
      markers +=
          html("<circle cx='{:.2f}%' cy='{:.2f}%' r='3'><title>{}: {} {} {}</title></circle>",
               x.axis.place(point.x), 100 - y.axis.place(point.y), line.name, y.describe(point.y),
               x.preposition, x.describe(point.x));
    }
  }
  return html("<g class='markers {}{}'>{}</g>\n", line.style,
              count > kMostVisibleMarkers ? " many" : "", markers);
}

}  // namespace

Axis axis_over(double low, double high, double unit, const char* suffix) {
  return ticked_axis(low, high, unit, suffix, /*widen=*/false);
}

Axis axis_around(double low, double high, double unit, const char* suffix) {
  return ticked_axis(low, high, unit, suffix, /*widen=*/true);
}

Axis count_axis(double highest) {
  if (highest >= 3e6) {
    return axis_over(0, highest, 1e6, "M");
  }
  return highest >= 3e3 ? axis_over(0, highest, 1e3, "k") : axis_over(0, highest);
}

Axis time_axis(double seconds) {
  if (seconds >= 3 * 3600) {
    return axis_over(0, seconds, 3600, " h");
  }
  if (seconds >= 3 * 60) {
    return axis_over(0, seconds, 60, " min");
  }
  return seconds >= 1 ? axis_over(0, seconds, 1, " s") : axis_over(0, seconds, 1e-3, " ms");
}

Html horizontal_scale(const Axis& axis) {
  Html scale;
  for (const auto& [value, label] : axis.ticks) {
    scale += html(
        "<line x1='{0:.2f}%' x2='{0:.2f}%' y2='100%'/>"
        "<text x='{0:.2f}%' y='100%' dy='17'>{1}</text>",
        axis.place(value), label);
  }
  return html("<g class='scale x'>{}</g>\n", scale);
}

Html vertical_scale(const Axis& axis) {
  Html scale;
  for (const auto& [value, label] : axis.ticks) {
    scale += html(
        "<line x2='100%' y1='{0:.2f}%' y2='{0:.2f}%'/><text x='-8' y='{0:.2f}%' dy='4'>{1}</text>",
        100 - axis.place(value), label);
  }
  return html("<g class='scale y'>{}</g>\n", scale);
}

std::vector<Point> thinned(const std::vector<Point>& points, std::size_t buckets) {
  if (points.size() <= 3 * buckets) {
    return points;
  }
  std::set<std::size_t> kept{0, points.size() - 1};
  for (std::size_t bucket = 0; bucket < buckets; ++bucket) {
    std::optional<std::size_t> lowest;
    std::optional<std::size_t> highest;
    std::optional<std::size_t> gap;
    for (std::size_t index = bucket * points.size() / buckets;
         index < (bucket + 1) * points.size() / buckets; ++index) {
      if (!is_finite(points[index])) {
        gap = index;
        continue;
      }
      lowest = lowest && points[*lowest].y <= points[index].y ? lowest : index;
      highest = highest && points[*highest].y >= points[index].y ? highest : index;
    }
    kept.insert({lowest.value_or(0), highest.value_or(0), gap.value_or(0)});
  }
  std::vector<Point> fewer;
  for (const std::size_t index : kept) {
    fewer.push_back(points[index]);
  }
  return fewer;
}

Html line_chart(const std::string& label, const std::vector<Line>& lines, const Dimension& x,
                const Dimension& y) {
  Html paths;
  Html markers;
  for (const Line& line : lines) {
    paths += path_of(line, x.axis, y.axis);
    paths += error_bars_of(line, x.axis, y.axis);
    markers += markers_of(line, x, y);
  }
  // The inner drawing clips the lines. Its margin leaves room for their thickness.
  return html(
      "<div class='chart'><svg role='img' aria-label='{}'>{}{}"
      "<svg x='-1%' y='-1%' width='102%' height='102%' viewBox='-1 -1 102 102' "
      "preserveAspectRatio='none'>\n{}</svg>{}</svg></div>",
      label, horizontal_scale(x.axis), vertical_scale(y.axis), paths, markers);
}

}  // namespace millrace::experiments::report
