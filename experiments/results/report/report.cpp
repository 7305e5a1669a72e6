#include "experiments/results/report/report.h"

#include <millrace/error.h>
#include <millrace/system.h>

#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>

#include "experiments/cli/console.h"
#include "experiments/cli/flags.h"
#include "experiments/results/report/html.h"
#include "experiments/results/report/page.h"
#include "experiments/results/run_folder.h"
#include "runtime/schedule/trace.h"
#include "runtime/util/file.h"

namespace millrace::experiments {
namespace report {
namespace {

const char* purpose_of(Page::Kind kind) {
  switch (kind) {
    case Page::Kind::training:
      return "training run";
    case Page::Kind::comparison:
      return "comparison of schedules";
    case Page::Kind::study:
      return "study of schedules and stages";
    case Page::Kind::balance:
      return "stage balance";
    case Page::Kind::prediction:
      return "predicted stage balance";
  }
  return "";
}

std::string subject_of(const Page& page) {
  return page.has_trained() ? page.settings.config.model + " on " + page.settings.dataset
                            : page.balance->model;
}

std::string devices_of(const Page& page) {
  std::vector<std::string> devices;
  for (const ShownRun& run : page.runs) {
    const Plan& plan = run.summary.plan;
    for (const std::string& device : plan.devices | std::views::take(plan.stages())) {
      if (std::ranges::count(devices, device) == 0) {
        devices.push_back(device);
      }
    }
  }
  return devices.size() > 4 ? count_of(devices.size(), "device", "devices")
                            : fmt::to_string(fmt::join(devices, ", "));
}

Html page_header(const Page& page) {
  Html facts;
  if (page.settings.synthetic) {
    facts += html("<li class='warning'>synthetic data</li>");
  }
  if (page.kind == Page::Kind::prediction) {
    facts += html("<li class='warning'>PREDICTION: nothing was run</li>");
  }
  const double batch_size =
      page.has_trained() ? page.settings.config.batch_size : page.balance->batch_size;
  const double test_samples = page.has_trained() ? page.settings.test_samples : kUnknown;
  for (const std::string& fact :
       {devices_of(page), count_of(batch_size, "sample a batch", "samples a batch"),
        count_of(test_samples, "test sample", "test samples")}) {
    facts += fact.empty() ? Html() : html("<li>{}</li>", fact);
  }
  return html("<header><p><b>millrace</b> {}</p><h1>{}</h1><ul>{}</ul></header>\n",
              purpose_of(page.kind), subject_of(page), facts);
}

Html page_footer(const Page& page) {
  const Program program = page.has_trained() ? Program::train : Program::balance;
  Html options;
  for (const auto& [flag, value] : flags_in_use(program, page.settings.config)) {
    options += html("<div><dt>{}</dt><dd>{}</dd></div>\n", flag, value);
  }
  return html(
      "<footer><details><summary>Options{}</summary><dl>\n{}</dl></details>"
      "<p>millrace {}</p></footer>\n",
      page.runs.size() > 1 ? " of the last run" : "", options, system_info().version);
}

Html sections_of(const Page& page) {
  const Html timeline = timeline_section(page);
  const Html balance = html("{}{}", stages_section(page), cuts_section(page));
  return page.has_trained()
             ? html("{}{}{}{}", results_section(page), curves_section(page), timeline, balance)
             : html("{}{}{}", results_section(page), balance, timeline);
}

std::string render(const Page& page, const Html& sections) {
  return html(R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{}: {}</title>
<style>
{}</style></head><body>
{}<main>
{}</main>
{}</body></html>
)",
              subject_of(page), purpose_of(page.kind), Html{style_sheet()}, page_header(page),
              sections, page_footer(page))
      .markup;
}

/// Lists every run that the comparison set out to make, also those that a signal has prevented.
Page page_of(const Comparison& comparison) {
  static const Summary kAbsent{.status = Status::absent};
  const bool is_study = comparison.folders.size() > comparison.schedules.size();
  // The settings is the last run's, because the baseline lacks the pipeline's flags.
  Page page{is_study ? Page::Kind::study : Page::Kind::comparison, comparison.runs.back(), {}};
  for (const std::string& folder : comparison.folders) {
    const std::size_t index = page.runs.size();
    if (index >= comparison.runs.size()) {
      page.runs.push_back({kAbsent, folder, is_study ? 0 : index});
      continue;
    }
    const Summary& run = comparison.runs[index];
    const bool shows_choice = !is_study && run.schedule != folder;
    page.runs.push_back({.summary = run,
                         .name = shows_choice ? folder + " (" + run.schedule + ")" : folder,
                         .colour = colour_in(comparison, run.config.schedule()),
                         .speed_up = comparison.speed_up(run),
                         .speed_up_contended = comparison.is_contended(run)});
  }
  return page;
}

}  // namespace
}  // namespace report

std::string render_report(const Summary& summary) {
  const report::Page page{report::Page::Kind::training, summary, {{summary, summary.schedule}}};
  return report::render(page, report::sections_of(page));
}

std::string render_report(const Comparison& comparison) {
  const report::Page page = report::page_of(comparison);
  return report::render(page, page.kind == report::Page::Kind::study
                                  ? report::html("{}{}", report::study_section(comparison),
                                                 report::results_section(page))
                                  : report::sections_of(page));
}

std::string render_report(const BalanceFigures& balance) {
  using Kind = report::Page::Kind;
  const report::Page page{.kind = balance.step.measured ? Kind::balance : Kind::prediction,
                          .settings = balance.run,
                          .runs = {{balance.run, balance.run.schedule}},
                          .balance = &balance};
  return report::render(page, report::sections_of(page));
}

std::size_t timeline_events(const Plan& plan, int microbatches) {
  constexpr std::size_t kEventsPerPass = 5;
  constexpr std::size_t kMost = 50'000;
  const std::size_t steps = 24 + (std::size_t{4} * plan.stages());
  return std::min(kMost, steps * plan.balance.size() * microbatches * kEventsPerPass);
}

void write_report(const std::filesystem::path& folder, std::string_view page) try {
  io::write_atomically(folder / kReportFile, page);
} catch (const Error& error) {
  print_warning(error.what());
}

void write_timeline(const std::filesystem::path& folder, std::string_view trace, Summary& run) try {
  run.timeline = shortened_trace(trace, timeline_events(run.plan, run.microbatches));
  io::write_atomically(folder / kTimelineFile, run.timeline);
  if (run.config.trace) {
    io::write_atomically(folder / kTraceFile, trace);
  }
} catch (const Error& error) {
  print_warning(error.what());
}

}  // namespace millrace::experiments
