#include <algorithm>
#include <cmath>

#include "experiments/results/report/chart.h"
#include "experiments/results/report/html.h"
#include "experiments/results/report/sections.h"

namespace millrace::experiments::report {
namespace {

struct Plotted {
  const char* name;
  Mean GroupResult::* mean;
  std::string (*describe)(double);
  // As `axis_around` takes them.
  double unit = 1;
  const char* suffix = "";
};

std::string points_of(double share) {
  return std::isfinite(share) ? fmt::format("{:+.2f}", 100 * share) : "";
}

std::string style_of(const GroupResult& group) { return fmt::format("run{}", group.colour); }

Axis stages_axis(const Results& results) {
  Axis axis{.low = 0.5};
  for (const GroupResult& group : results.groups) {
    if (group.stage_count >= 1 &&
        std::ranges::count(axis.ticks, group.stage_count, &Axis::Tick::value) == 0) {
      axis.ticks.push_back({group.stage_count, whole(group.stage_count)});
      axis.high = std::max(axis.high, group.stage_count + 0.5);
    }
  }
  return axis;
}

Html against_stages(const Results& results, const Plotted& plotted) {
  std::vector<Line> lines;
  double low = kUnknown;
  double high = kUnknown;
  for (const GroupResult& group : results.groups) {
    const auto [value, given_error] = group.*plotted.mean;
    const double error = std::fmax(given_error, 0);
    if (lines.empty() || lines.back().name != group.schedule) {
      lines.push_back({.name = group.schedule, .style = style_of(group)});
    }
    lines.back().points.push_back({group.stage_count, value, error});
    low = std::fmin(low, value - error);
    high = std::fmax(high, value + error);
  }
  if (!std::isfinite(high - low)) {
    return {};
  }
  const Dimension stages{stages_axis(results),
                         [](double count) { return count_of(count, "stage", "stages"); }, "at"};
  return html(
      "<figure class='card'><figcaption>{} <span>against stages</span></figcaption>{}</figure>\n",
      plotted.name,
      line_chart(fmt::format("{} against stages", plotted.name), lines, stages,
                 {axis_around(low, high, plotted.unit, plotted.suffix), plotted.describe}));
}

Cells group_row(const GroupResult& group) {
  const auto [difference, error] = group.difference;
  return {legend_key(style_of(group), group.schedule),
          text(whole(group.stage_count)),
          text(whole(group.microbatches)),
          text(whole(group.completed) +
               (group.completed < group.runs ? " of " + whole(group.runs) : "")),
          text(percent(group.test_accuracy.value, 2)),
          text(group.schedule == "sequential"
                   ? ""
                   : points_of(difference) +
                         (std::isfinite(error) ? fmt::format(" ± {:.2f}", 100 * error) : "")),
          text(decimal(group.test_loss.value)),
          text(factor(group.speed_up.value) + (group.speed_up_contended ? "*" : ""))};
}

}  // namespace

Html study_section(const Results& results) {
  if (results.groups.empty()) {
    return {};
  }
  std::vector<Cells> rows;
  std::ranges::transform(results.groups, std::back_inserter(rows), group_row);
  Html means = table({{"Schedule", "label"},
                      {"Stages"},
                      {"Micro-batches"},
                      {"Seeds"},
                      {"Test accuracy", "number strong"},
                      {"Difference, points"},
                      {"Test loss"},
                      {"Speed-up", "number strong"}},
                     rows);
  if (std::ranges::any_of(results.groups, &GroupResult::speed_up_contended)) {
    means += html(
        "<p class='remark'>* Measured under contention, and so no guide to a quiet machine.</p>");
  }
  Html charts;
  for (const Plotted& plotted :
       {Plotted{"Test accuracy", &GroupResult::test_accuracy,
                [](double share) { return percent(share, 2); }, 0.01, "%"},
        Plotted{"Speed-up", &GroupResult::speed_up, factor, 1, "×"},
        Plotted{"Difference in points", &GroupResult::difference, points_of, 0.01},
        Plotted{"Test loss", &GroupResult::test_loss, decimal}}) {
    charts += against_stages(results, plotted);
  }
  return section("Results",
                 "Means over the seeds, with standard errors. Differences and speed-ups are from "
                 "the sequential run of the same seed.",
                 html("<div class='card'>{}</div><div class='grid'>\n{}</div>", means, charts));
}

}  // namespace millrace::experiments::report
