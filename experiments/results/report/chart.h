#pragma once

#include <string>
#include <vector>

#include "experiments/results/report/html.h"

namespace millrace::experiments::report {

// Drawings place everything in per cent, so that they stretch to any width while their text keeps
// its size.

struct Axis {
  struct Tick {
    double value;
    std::string label;
  };

  double low = 0;
  double high = 1;
  std::vector<Tick> ticks{};

  /// From 0 at `low` to 100 at `high`.
  [[nodiscard]] double place(double value) const { return 100 * (value - low) / (high - low); }
};

/// An axis from `low` to `high`, with ticks at round numbers. If the two are nearly equal, it
/// extends around them. Labels count in `unit`s and end in `suffix`.
Axis axis_over(double low, double high, double unit = 1, const char* suffix = "");
/// The same, but widened to begin and end with a tick.
Axis axis_around(double low, double high, double unit = 1, const char* suffix = "");
Axis count_axis(double highest);
Axis time_axis(double seconds);

// Grid lines with their labels, for an <svg>.
Html horizontal_scale(const Axis& axis);
Html vertical_scale(const Axis& axis);

struct Point {
  double x;
  double y;
  /// The standard error of y. Above 0, the point gets an error bar.
  double error = 0;
};

struct Line {
  std::string name{};
  /// Classes of report.css.
  std::string style{};
  /// In order of x. A point that is not finite leaves a gap.
  std::vector<Point> points{};
};

struct Dimension {
  Axis axis;
  /// Formats a value for a point's tooltip.
  std::string (*describe)(double);
  const char* preposition = "after";
};

/// An <svg> whose size does not grow with the number of points. Lines may leave it at the top.
Html line_chart(const std::string& label, const std::vector<Line>& lines, const Dimension& x,
                const Dimension& y);

/// Keeps at most 3 points for each of `buckets`: the peak, the trough and a gap. The ends stay too.
std::vector<Point> thinned(const std::vector<Point>& points, std::size_t buckets);

}  // namespace millrace::experiments::report
