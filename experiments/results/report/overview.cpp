#include <algorithm>
#include <cmath>

#include "experiments/results/report/html.h"
#include "experiments/results/report/page.h"

namespace millrace::experiments::report {
namespace {

std::string rate_text(double rate) { return rate < 100 ? decimal(rate) : whole(rate); }

Cells run_row(const ShownRun& shown) {
  const Summary& run = shown.summary;
  const Html status = html("<span class='status {}'>{}</span>",
                           run.status == Status::completed ? "good" : "poor", name_of(run.status));
  const bool is_absent = run.status == Status::absent;
  const auto figure = [&](const std::string& value) {
    return is_absent || run.status == Status::skipped ? Html() : text(value);
  };
  const Score test = run.test.value_or(Score{.loss = kUnknown});
  const std::optional<Metrics> reached = run.target_reached();
  const bool has_target = run.config.target_accuracy && run.state.samples_seen > 0;
  const std::string replicas =
      run.plan.replicas > 1 ? " × " + whole(run.plan.replicas) + " replicas" : "";
  return {legend_key(shown),
          text(is_absent ? "" : whole(run.plan.stages()) + replicas),
          figure(percent(or_unknown(test.accuracy), 2)),
          figure(decimal(test.loss)),
          figure(percent(or_unknown(run.fresh_accuracy()), 2)),
          figure(factor(or_unknown(shown.speed_up)) + (shown.speed_up_contended ? "*" : "")),
          figure(rate_text(or_unknown(run.samples_per_second()))),
          figure(whole(run.state.samples_seen)),
          figure(duration(run.state.train_seconds)),
          figure(reached ? duration(reached->seconds) : (has_target ? "not reached" : "")),
          status};
}

Html remark_on_microbatches(const Page& page) {
  std::string splits;
  for (const ShownRun& run : page.runs) {
    if (run.summary.microbatches > 1) {
      splits += fmt::format("{}{} under {}", splits.empty() ? "" : ", ",
                            whole(run.summary.microbatches), run.name);
    }
  }
  if (splits.empty()) {
    return {};
  }
  return html("<p class='remark'>Micro-batches, which batch norm and dropout notice: {}.</p>",
              splits);
}

Html remark_on_contention(const Page& page) {
  if (std::ranges::none_of(page.runs, &ShownRun::speed_up_contended)) {
    return {};
  }
  std::string shares;
  for (const ShownRun& run : page.runs) {
    if (run.summary.status != Status::absent) {
      shares += fmt::format("{}{} under {}", shares.empty() ? "" : ", ",
                            percent(run.summary.contention()), run.name);
    }
  }
  return html(
      "<p class='remark'>* Measured under contention, and so no guide to a quiet machine. CPU time "
      "lost to other programs: {}.</p>",
      shares);
}

Html training_results(const Page& page) {
  std::vector<Cells> rows;
  Html remarks;
  for (const ShownRun& run : page.runs) {
    rows.push_back(run_row(run));
    if (!run.summary.reason.empty()) {
      remarks += html("<p class='remark'><b>{} {}:</b> {}</p>", run.name,
                      name_of(run.summary.status), run.summary.reason);
    }
  }
  if (page.kind == Page::Kind::comparison) {
    remarks += remark_on_contention(page);
    remarks += remark_on_microbatches(page);
  }
  const double target = or_unknown(page.settings.config.target_accuracy);
  const Html figures = table({{page.kind == Page::Kind::study ? "Run" : "Schedule", "label"},
                              {"Stages"},
                              {"Test accuracy", "number strong"},
                              {"Test loss"},
                              {"On new samples"},
                              {"Speed-up", "number strong"},
                              {"Samples/s"},
                              {"Samples"},
                              {"Time"},
                              {fmt::format("Time to {:.4g}%", 100 * target)},
                              {"Status"}},
                             rows);
  std::string note = "Times leave out start-up and tests.";
  if (page.kind == Page::Kind::comparison) {
    note = "The same starting weights, samples and cores for every run. " + note;
  }
  if (page.kind == Page::Kind::study) {
    note = "Each has a report of its own, in the folder of its name. " + note;
  }
  return section(page.kind == Page::Kind::study ? "Runs" : "Results", note,
                 html("<div class='card'>{}{}</div>", figures, remarks));
}

Html tile(std::string_view name, const std::string& value) {
  return value.empty() ? Html()
                       : html("<div class='card'><dt>{}</dt><dd>{}</dd></div>\n", name, value);
}

Html balance_results(const BalanceFigures& balance) {
  const auto& [predicted, measured] = balance.step;
  const double error = predicted / or_unknown(measured) - 1;
  Html tiles = tile("Predicted step", duration(predicted));
  tiles += tile("Measured step", duration(or_unknown(measured)));
  tiles +=
      tile("Prediction off by", std::isfinite(error) ? fmt::format("{:+.1f}%", 100 * error) : "");
  tiles += tile("Samples/s", rate_text(balance.batch_size / measured.value_or(predicted)));
  tiles += tile("Busiest stage", whole(balance.bottleneck));
  tiles += tile("Stages idle", percent(balance.idle_share));
  return section("Results",
                 measured ? "Measured in the steady state, on random input."
                          : "Every figure is predicted from a profile; nothing was run.",
                 html("<dl class='tiles'>\n{}</dl>", tiles));
}

}  // namespace

Html results_section(const Page& page) {
  return page.has_trained() ? training_results(page) : balance_results(*page.balance);
}

}  // namespace millrace::experiments::report
