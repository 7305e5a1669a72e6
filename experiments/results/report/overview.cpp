#include <algorithm>
#include <cmath>

#include "experiments/results/report/html.h"
#include "experiments/results/report/sections.h"

namespace millrace::experiments::report {
namespace {

std::string rate_text(double rate) { return rate < 100 ? decimal(rate) : whole(rate); }

Cells row_of(const RunResult& run, bool has_target) {
  const Html status = html("<span class='status {}'>{}</span>",
                           run.status == "completed" ? "good" : "poor", run.status);
  const auto figure = [&](const std::string& value) {
    return run.status == "skipped" ? Html() : text(value);
  };
  const bool has_missed = has_target && run.samples > 0 && std::isnan(run.seconds_to_target);
  return {legend_key(run),
          text(whole(run.stage_count) +
               (run.replicas > 1 ? " × " + whole(run.replicas) + " replicas" : "")),
          figure(percent(run.test_accuracy, 2)),
          figure(decimal(run.test_loss)),
          figure(percent(run.fresh_accuracy, 2)),
          figure(factor(run.speed_up) + (run.speed_up_contended ? "*" : "")),
          figure(rate_text(run.samples_per_second)),
          figure(whole(run.samples)),
          figure(duration(run.seconds)),
          figure(has_missed ? "not reached" : duration(run.seconds_to_target)),
          status};
}

Html remark_on_microbatches(const Results& results) {
  std::string splits;
  for (const RunResult& run : results.runs) {
    if (run.microbatches > 1) {
      splits += fmt::format("{}{} under {}", splits.empty() ? "" : ", ", whole(run.microbatches),
                            run.name);
    }
  }
  if (splits.empty()) {
    return {};
  }
  return html("<p class='remark'>Micro-batches, which batch norm and dropout notice: {}.</p>",
              splits);
}

Html remark_on_contention(const Results& results) {
  if (std::ranges::none_of(results.runs, &RunResult::speed_up_contended)) {
    return {};
  }
  std::string shares;
  for (const RunResult& run : results.runs) {
    if (std::isfinite(run.contention)) {
      shares += fmt::format("{}{} under {}", shares.empty() ? "" : ", ", percent(run.contention),
                            run.name);
    }
  }
  return html(
      "<p class='remark'>* Measured under contention, and so no guide to a quiet machine. CPU time "
      "lost to other programs: {}.</p>",
      shares);
}

Html training_results(const Results& results) {
  std::vector<Cells> rows;
  Html remarks;
  for (const RunResult& run : results.runs) {
    rows.push_back(row_of(run, std::isfinite(results.target_accuracy)));
    if (!run.reason.empty()) {
      remarks += html("<p class='remark'><b>{} {}:</b> {}</p>", run.name, run.status, run.reason);
    }
  }
  if (results.kind == Results::Kind::comparison) {
    remarks += remark_on_contention(results);
    remarks += remark_on_microbatches(results);
  }
  const Html figures = table({{results.kind == Results::Kind::study ? "Run" : "Schedule", "label"},
                              {"Stages"},
                              {"Test accuracy", "number strong"},
                              {"Test loss"},
                              {"On new samples"},
                              {"Speed-up", "number strong"},
                              {"Samples/s"},
                              {"Samples"},
                              {"Time"},
                              {fmt::format("Time to {:.4g}%", 100 * results.target_accuracy)},
                              {"Status"}},
                             rows);
  std::string note = "Times leave out start-up and tests.";
  if (results.kind == Results::Kind::comparison) {
    note = "The same starting weights, samples and cores for every run. " + note;
  }
  if (results.kind == Results::Kind::study) {
    note = "Each has a report of its own, in the folder of its name. " + note;
  }
  return section(results.kind == Results::Kind::study ? "Runs" : "Results", note,
                 html("<div class='card'>{}{}</div>", figures, remarks));
}

Html tile(std::string_view name, const std::string& value) {
  return value.empty() ? Html()
                       : html("<div class='card'><dt>{}</dt><dd>{}</dd></div>\n", name, value);
}

Html balance_results(const Results& results) {
  const bool is_prediction = results.kind == Results::Kind::prediction;
  const double step = is_prediction ? results.predicted_step : results.measured_step;
  const double error = results.predicted_step / results.measured_step - 1;
  Html tiles = tile("Predicted step", duration(results.predicted_step));
  tiles += tile("Measured step", duration(results.measured_step));
  tiles +=
      tile("Prediction off by", std::isfinite(error) ? fmt::format("{:+.1f}%", 100 * error) : "");
  tiles += tile("Samples/s", rate_text(results.batch_size / step));
  tiles += tile("Busiest stage", whole(results.bottleneck));
  tiles += tile("Stages idle", percent(results.idle_share));
  return section("Results",
                 is_prediction ? "Every figure is predicted from a profile; nothing was run."
                               : "Measured in the steady state, on random input.",
                 html("<dl class='tiles'>\n{}</dl>", tiles));
}

}  // namespace

Html results_section(const Results& results) {
  return results.has_trained() ? training_results(results) : balance_results(results);
}

}  // namespace millrace::experiments::report
