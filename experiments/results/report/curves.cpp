#include <algorithm>
#include <cmath>

#include "experiments/results/report/chart.h"
#include "experiments/results/report/html.h"
#include "experiments/results/report/sections.h"

namespace millrace::experiments::report {
namespace {

using Field = double Evaluation::*;

struct Quantity {
  const char* name;
  Field train;
  Field test;
};

constexpr Quantity kAccuracy{"Accuracy", &Evaluation::train_accuracy, &Evaluation::test_accuracy};
constexpr Quantity kLoss{"Loss", &Evaluation::train_loss, &Evaluation::test_loss};

/// False for NaN, and for what would overflow in an axis's arithmetic.
bool is_plottable(double value) { return std::abs(value) < 1e150; }

/// The test lines come last, so that they lie on top.
std::vector<Line> lines_of(const Results& results, Field x, const Quantity& quantity) {
  std::vector<Line> lines;
  for (const Field y : {quantity.train, quantity.test}) {
    const char* const split = y == quantity.train ? "training" : "test";
    for (const RunResult& run : results.runs) {
      Line line{.name = run.name + ", " + split, .style = colour_of(run) + " " + split};
      bool has_points = false;
      const bool is_logged = y == quantity.train && !run.train_rows.empty();
      for (const Evaluation& row : is_logged ? run.train_rows : run.evaluations) {
        const bool is_known = is_plottable(row.*x) && is_plottable(row.*y);
        line.points.push_back(is_known ? Point{row.*x, row.*y} : Point{kUnknown, kUnknown});
        has_points |= is_known;
      }
      if (has_points) {
        lines.push_back(std::move(line));
      }
    }
  }
  return lines;
}

struct Extent {
  double right = 0;
  double bottom = kUnknown;
  /// Without the lines that blew up, which would flatten the others.
  double top = kUnknown;
  double peak = kUnknown;
};

Extent extent_of(const std::vector<Line>& lines, bool can_blow_up) {
  Extent extent;
  std::vector<double> peaks;
  for (const Line& line : lines) {
    double& peak = peaks.emplace_back(kUnknown);
    for (const auto& [x, y, error] : line.points) {
      extent.right = std::fmax(extent.right, x);
      extent.bottom = std::fmin(extent.bottom, y);
      peak = std::fmax(peak, y);
    }
  }
  std::ranges::sort(peaks);
  const double typical = peaks[(peaks.size() - 1) / 2];
  extent.peak = peaks.back();
  extent.top = can_blow_up && typical > 0
                   ? *std::prev(std::ranges::upper_bound(peaks, 10 * typical))
                   : extent.peak;
  return extent;
}

bool has_curves(const Results& results) {
  return std::ranges::any_of(results.runs, [](const RunResult& run) {
    return std::max(run.evaluations.size(), run.train_rows.size()) > 1;
  });
}

Dimension progress_dimension(Field field, double highest) {
  if (field == &Evaluation::seconds) {
    return {time_axis(highest), duration};
  }
  return {count_axis(highest), [](double count) { return count_of(count, "sample", "samples"); }};
}

Dimension score_dimension(const Quantity& quantity, const Extent& extent) {
  if (&quantity == &kLoss) {
    return {axis_around(extent.bottom, extent.top), decimal};
  }
  // At least two points of accuracy, and never beyond 100%.
  const double bottom = std::clamp(extent.top - 0.02, 0.0, std::max(extent.bottom, 0.0));
  return {axis_around(bottom, std::max(extent.top, 0.02), 0.01, "%"),
          [](double share) { return percent(share, 2); }};
}

Html curve_figure(const Results& results, Field x, const Quantity& quantity) {
  const std::vector<Line> lines = lines_of(results, x, quantity);
  if (lines.empty()) {
    return {};
  }
  Extent extent = extent_of(lines, /*can_blow_up=*/&quantity == &kLoss);
  if (!has_curves(results)) {
    // Lone points would otherwise sit in the corners, and look far apart.
    extent.right *= 1.1;
    extent.bottom = std::min(extent.bottom, 0.0);
  }
  const Dimension score = score_dimension(quantity, extent);
  const char* const against = x == &Evaluation::seconds ? "training time" : "samples";
  const std::string overflow = score.axis.place(extent.peak) > 101
                                   ? fmt::format("; off the chart, up to {:.3g}", extent.peak)
                                   : "";
  return html(
      "<figure class='card'><figcaption>{} <span>against {}{}</span></figcaption>{}</figure>\n",
      quantity.name, against, overflow,
      line_chart(fmt::format("{} against {}", quantity.name, against), lines,
                 progress_dimension(x, extent.right), score));
}

}  // namespace

Html curves_section(const Results& results) {
  Html figures;
  for (const Quantity* quantity : {&kAccuracy, &kLoss}) {
    figures += curve_figure(results, &Evaluation::samples, *quantity);
    figures += curve_figure(results, &Evaluation::seconds, *quantity);
  }
  if (figures.empty()) {
    return {};
  }
  Html legend;
  for (const RunResult& run : results.runs) {
    legend += run.evaluations.empty() && run.train_rows.empty() ? Html() : legend_key(run);
  }
  legend += legend_key("stroke", "test");
  legend += legend_key("stroke training", "training");
  return section("Learning",
                 has_curves(results) ? "Training figures are means since the previous point."
                                     : "There was one test; --eval-every gives curves.",
                 html("<p class='legend'>{}</p><div class='grid'>\n{}</div>", legend, figures));
}

}  // namespace millrace::experiments::report
