#include <algorithm>
#include <cmath>

#include "experiments/results/report/chart.h"
#include "experiments/results/report/html.h"
#include "experiments/results/report/page.h"

namespace millrace::experiments::report {
namespace {

enum class Quantity : std::uint8_t { accuracy, loss };
enum class Against : std::uint8_t { samples, seconds };

/// False for NaN, and for what would overflow in an axis's arithmetic.
bool is_plottable(double value) { return std::abs(value) < 1e150; }

/// A point for the `score` of each row. A score that is absent or cannot be plotted leaves a gap.
template <class Row, class MaybeScore>
std::vector<Point> curve_of(const std::vector<Row>& rows, MaybeScore Row::* score,
                            Quantity quantity, Against against) {
  std::vector<Point> points;
  for (const Row& row : rows) {
    const Score value = std::optional<Score>(row.*score).value_or(Score{.loss = kUnknown});
    const double x = against == Against::seconds ? row.seconds : row.samples_seen;
    const double y = quantity == Quantity::loss ? value.loss : or_unknown(value.accuracy);
    points.push_back(is_plottable(x) && is_plottable(y) ? Point{x, y} : Point{kUnknown, kUnknown});
  }
  return points;
}

std::vector<Line> lines_of(const Page& page, Quantity quantity, Against against) {
  std::vector<Line> lines;
  const auto add = [&](const ShownRun& run, const std::string& split, std::vector<Point> points) {
    if (std::ranges::any_of(points, is_plottable, &Point::y)) {
      lines.push_back(
          {run.name + ", " + split, colour_class(run.colour) + " " + split, std::move(points)});
    }
  };
  for (const ShownRun& run : page.runs) {
    const auto& [tests, train_rows] = run.summary.history;
    add(run, "training",
        train_rows.empty() ? curve_of(tests, &Metrics::train, quantity, against)
                           : curve_of(train_rows, &TrainRow::train, quantity, against));
  }
  // The test lines come last, so that they lie on top.
  for (const ShownRun& run : page.runs) {
    add(run, "test", curve_of(run.summary.history.tests, &Metrics::test, quantity, against));
  }
  return lines;
}

struct Extent {
  double right = 0;
  double bottom = kUnknown;
  /// The top of the chart. It ignores lines that blew up, which would flatten the others.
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

std::size_t row_count(const ShownRun& run) {
  return std::max(run.summary.history.tests.size(), run.summary.history.train_rows.size());
}

bool has_curves(const Page& page) {
  return std::ranges::any_of(page.runs, [](const ShownRun& run) { return row_count(run) > 1; });
}

Dimension progress_dimension(Against against, double highest) {
  if (against == Against::seconds) {
    return {time_axis(highest), duration};
  }
  return {count_axis(highest), [](double count) { return count_of(count, "sample", "samples"); }};
}

Dimension score_dimension(Quantity quantity, const Extent& extent) {
  if (quantity == Quantity::loss) {
    return {axis_around(extent.bottom, extent.top), decimal};
  }
  // At least two points of accuracy, and never beyond 100%.
  const double bottom = std::clamp(extent.top - 0.02, 0.0, std::max(extent.bottom, 0.0));
  return {axis_around(bottom, std::max(extent.top, 0.02), 0.01, "%"),
          [](double share) { return percent(share, 2); }};
}

Html curve_figure(const Page& page, Quantity quantity, Against against) {
  const std::vector<Line> lines = lines_of(page, quantity, against);
  if (lines.empty()) {
    return {};
  }
  Extent extent = extent_of(lines, /*can_blow_up=*/quantity == Quantity::loss);
  if (!has_curves(page)) {
    // Lone points would otherwise sit in the corners, and look far apart.
    extent.right *= 1.1;
    extent.bottom = std::min(extent.bottom, 0.0);
  }
  const Dimension score = score_dimension(quantity, extent);
  const char* const y_name = quantity == Quantity::loss ? "Loss" : "Accuracy";
  const char* const x_name = against == Against::seconds ? "training time" : "samples";
  const std::string overflow = score.axis.place(extent.peak) > 101
                                   ? fmt::format("; off the chart, up to {:.3g}", extent.peak)
                                   : "";
  return html(
      "<figure class='card'><figcaption>{} <span>against {}{}</span></figcaption>{}</figure>\n",
      y_name, x_name, overflow,
      line_chart(fmt::format("{} against {}", y_name, x_name), lines,
                 progress_dimension(against, extent.right), score));
}

}  // namespace

Html curves_section(const Page& page) {
  Html figures;
  for (const Quantity quantity : {Quantity::accuracy, Quantity::loss}) {
    figures += curve_figure(page, quantity, Against::samples);
    figures += curve_figure(page, quantity, Against::seconds);
  }
  if (figures.empty()) {
    return {};
  }
  Html legend;
  for (const ShownRun& run : page.runs) {
    legend += row_count(run) == 0 ? Html() : legend_key(run);
  }
  legend += legend_key("stroke", "test");
  legend += legend_key("stroke training", "training");
  return section("Learning",
                 has_curves(page) ? "Training figures are means since the previous point."
                                  : "There was one test; --eval-every gives curves.",
                 html("<p class='legend'>{}</p><div class='grid'>\n{}</div>", legend, figures));
}

}  // namespace millrace::experiments::report
