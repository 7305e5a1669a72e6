#pragma once

#include <string>
#include <vector>

#include "experiments/report/axis.h"
#include "experiments/report/html.h"

namespace millrace::experiments::report {

struct Point {
  double x;
  double y;
  /// Of y. Above 0, the point gets an error bar.
  double error = 0;
};

struct Line {
  std::string name{};
  /// Classes of report.css.
  std::string style{};
  /// In order of x. One that is not finite leaves a gap.
  std::vector<Point> points{};
};

struct Dimension {
  Axis axis;
  /// For the title of a point.
  std::string (*describe)(double);
  const char* preposition = "after";
};

/// An <svg> whose size does not grow with the number of points. Lines may leave it at the top.
Html line_chart(const std::string& label, const std::vector<Line>& lines, const Dimension& x,
                const Dimension& y);

/// At most 3 points for each of `buckets`, with the ends, the peaks, the troughs and the gaps.
std::vector<Point> thinned(const std::vector<Point>& points, std::size_t buckets);

}  // namespace millrace::experiments::report
