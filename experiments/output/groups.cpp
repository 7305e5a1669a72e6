#include "experiments/output/groups.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "experiments/output/table.h"

namespace millrace::experiments {
namespace {

using Figure = std::optional<double>;

Figure accuracy_in(const Summary& run) { return run.test ? run.test->accuracy : std::nullopt; }
Figure loss_in(const Summary& run) { return run.test ? Figure(run.test->loss) : std::nullopt; }

RunGroup group_of(const std::vector<const Summary*>& runs, const Comparison& comparison) {
  const auto over_runs = [&](auto figure_of) {
    std::vector<double> values;
    for (const Summary* run : runs) {
      if (const Figure figure = figure_of(*run); figure && run->status == Status::completed) {
        values.push_back(*figure);
      }
    }
    return estimate_of(values);
  };
  const auto paired = [&](Figure (*figure_of)(const Summary&)) {
    return over_runs([&](const Summary& run) {
      const Figure own = figure_of(run);
      const Figure baselines = figure_of(comparison.baseline_of(run));
      return own && baselines ? Figure(*own - *baselines) : std::nullopt;
    });
  };
  return {
      .schedule = runs.front()->config.schedule(),
      .stages = runs.front()->plan.stages(),
      .microbatches = runs.front()->microbatches,
      .runs = static_cast<int>(runs.size()),
      .completed = static_cast<int>(std::ranges::count(runs, Status::completed, &Summary::status)),
      .test_accuracy = over_runs(accuracy_in),
      .difference = paired(accuracy_in),
      .test_loss = over_runs(loss_in),
      .loss_difference = paired(loss_in),
      .fresh_accuracy = over_runs([](const Summary& run) { return run.fresh_accuracy; }),
      .speed_up = over_runs([&](const Summary& run) { return comparison.speed_up(run); }),
      .is_contended = std::ranges::any_of(
          runs, [&](const Summary* run) { return comparison.is_contended(*run); })};
}

std::string percent_cell(const Estimate& share) {
  return share.mean ? fmt::format("{:.2f}%", 100 * *share.mean) : "-";
}

std::string difference_cell(const Estimate& difference, double scale, int decimals) {
  if (!difference.mean) {
    return "-";
  }
  return fmt::format("{:+.{}f}", scale * *difference.mean, decimals) +
         (difference.error ? fmt::format(" +- {:.{}f}", scale * *difference.error, decimals) : "");
}

}  // namespace

Estimate estimate_of(std::span<const double> values) {
  if (values.empty()) {
    return {};
  }
  const auto count = static_cast<double>(values.size());
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
  double squares = 0;
  for (const double value : values) {
    squares += (value - mean) * (value - mean);
  }
  return {mean, count > 1 ? Figure(std::sqrt(squares / (count - 1) / count)) : std::nullopt};
}

std::vector<RunGroup> groups_of(const Comparison& comparison) {
  std::vector<RunGroup> groups;
  for (const std::string& schedule : comparison.schedules) {
    std::map<int, std::vector<const Summary*>> by_stages;
    for (const Summary& run : comparison.runs) {
      if (run.config.schedule() == schedule) {
        by_stages[run.plan.stages()].push_back(&run);
      }
    }
    for (const auto& [stages, runs] : by_stages) {
      groups.push_back(group_of(runs, comparison));
    }
  }
  return groups;
}

std::string study_table(const Comparison& comparison) {
  Table table({{"schedule", Table::left},
               {"stages"},
               {"seeds"},
               {"accuracy"},
               {"difference"},
               {"fresh"},
               {"loss"},
               {"speed-up"}});
  std::string notes =
      "(means over the seeds; differences from the same seed's sequential run, +- their\n"
      "standard error)\n";
  bool is_contended = false;
  for (const RunGroup& group : groups_of(comparison)) {
    const std::string difference = group.test_accuracy.mean
                                       ? difference_cell(group.difference, 100, 2)
                                       : difference_cell(group.loss_difference, 1, 4);
    table.add({group.schedule, std::to_string(group.stages),
               group.completed == group.runs ? std::to_string(group.runs)
                                             : fmt::format("{} of {}", group.completed, group.runs),
               percent_cell(group.test_accuracy), group.schedule == "sequential" ? "-" : difference,
               percent_cell(group.fresh_accuracy),
               group.test_loss.mean ? fmt::format("{:.4f}", *group.test_loss.mean) : "-",
               group.speed_up.mean
                   ? fmt::format("{:.2f}x{}", *group.speed_up.mean, group.is_contended ? "*" : "")
                   : "-"});
    is_contended = is_contended || group.is_contended;
  }
  if (is_contended) {
    notes += "(* contended: a run lost CPU time to other programs)\n";
  }
  return notes + table.text();
}

}  // namespace millrace::experiments
