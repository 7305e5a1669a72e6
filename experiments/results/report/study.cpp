#include <algorithm>
#include <cmath>

#include "experiments/results/report/chart.h"
#include "experiments/results/report/html.h"
#include "experiments/results/report/page.h"

namespace millrace::experiments::report {
namespace {

struct Plotted {
  const char* name;
  Estimate RunGroup::* estimate;
  std::string (*describe)(double);
  // As `axis_around` takes them.
  double unit = 1;
  const char* suffix = "";
};

std::string points_of(double share) {
  return std::isfinite(share) ? fmt::format("{:+.2f}", 100 * share) : "";
}

Axis stages_axis(const std::vector<RunGroup>& groups) {
  Axis axis{.low = 0.5};
  for (const RunGroup& group : groups) {
    if (std::ranges::count(axis.ticks, group.stages, &Axis::Tick::value) == 0) {
      axis.ticks.push_back({static_cast<double>(group.stages), whole(group.stages)});
      axis.high = std::max(axis.high, group.stages + 0.5);
    }
  }
  return axis;
}

Html against_stages(const Comparison& study, const std::vector<RunGroup>& groups,
                    const Plotted& plotted) {
  std::vector<Line> lines;
  double low = kUnknown;
  double high = kUnknown;
  for (const RunGroup& group : groups) {
    const double value = or_unknown((group.*plotted.estimate).mean);
    const double error = (group.*plotted.estimate).error.value_or(0);
    if (lines.empty() || lines.back().name != group.schedule) {
      lines.push_back(
          {.name = group.schedule, .style = colour_class(colour_in(study, group.schedule))});
    }
    lines.back().points.push_back({static_cast<double>(group.stages), value, error});
    low = std::fmin(low, value - error);
    high = std::fmax(high, value + error);
  }
  if (!std::isfinite(high - low)) {
    return {};
  }
  const Dimension stages{stages_axis(groups),
                         [](double count) { return count_of(count, "stage", "stages"); }, "at"};
  return html(
      "<figure class='card'><figcaption>{} <span>against stages</span></figcaption>{}</figure>\n",
      plotted.name,
      line_chart(fmt::format("{} against stages", plotted.name), lines, stages,
                 {axis_around(low, high, plotted.unit, plotted.suffix), plotted.describe}));
}

Cells group_row(const Comparison& study, const RunGroup& group) {
  const auto [difference, error] = group.difference;
  return {legend_key(colour_class(colour_in(study, group.schedule)), group.schedule),
          text(whole(group.stages)),
          text(whole(group.microbatches)),
          text(whole(group.completed) +
               (group.completed < group.runs ? " of " + whole(group.runs) : "")),
          text(percent(or_unknown(group.test_accuracy.mean), 2)),
          text(group.schedule == "sequential"
                   ? ""
                   : points_of(or_unknown(difference)) +
                         (error ? fmt::format(" ± {:.2f}", 100 * *error) : "")),
          text(decimal(or_unknown(group.test_loss.mean))),
          text(factor(or_unknown(group.speed_up.mean)) + (group.is_contended ? "*" : ""))};
}

}  // namespace

Html study_section(const Comparison& study) {
  const std::vector<RunGroup> groups = groups_of(study);
  std::vector<Cells> rows;
  for (const RunGroup& group : groups) {
    rows.push_back(group_row(study, group));
  }
  Html means = table({{"Schedule", "label"},
                      {"Stages"},
                      {"Micro-batches"},
                      {"Seeds"},
                      {"Test accuracy", "number strong"},
                      {"Difference, points"},
                      {"Test loss"},
                      {"Speed-up", "number strong"}},
                     rows);
  if (std::ranges::any_of(groups, &RunGroup::is_contended)) {
    means += html(
        "<p class='remark'>* Measured under contention, and so no guide to a quiet machine.</p>");
  }
  Html charts;
  for (const Plotted& plotted :
       {Plotted{"Test accuracy", &RunGroup::test_accuracy,
                [](double share) { return percent(share, 2); }, 0.01, "%"},
        Plotted{"Speed-up", &RunGroup::speed_up, factor, 1, "×"},
        Plotted{"Difference in points", &RunGroup::difference, points_of, 0.01},
        Plotted{"Test loss", &RunGroup::test_loss, decimal}}) {
    charts += against_stages(study, groups, plotted);
  }
  return section("Results",
                 "Means over the seeds, with standard errors. Differences and speed-ups are from "
                 "the sequential run of the same seed.",
                 html("<div class='card'>{}</div><div class='grid'>\n{}</div>", means, charts));
}

}  // namespace millrace::experiments::report
