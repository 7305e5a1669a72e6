#include "experiments/results/report/report.h"

#include <algorithm>

#include "experiments/results/report/html.h"
#include "experiments/results/report/sections.h"

namespace millrace::experiments {
namespace report {
namespace {

const char* purpose_of(Results::Kind kind) {
  switch (kind) {
    case Results::Kind::training:
      return "training run";
    case Results::Kind::comparison:
      return "comparison of schedules";
    case Results::Kind::study:
      return "study of schedules and stages";
    case Results::Kind::balance:
      return "stage balance";
    case Results::Kind::prediction:
      return "predicted stage balance";
  }
  return "";
}

std::string subject_of(const Results& results) {
  if (results.model.empty()) {
    return "No results yet";
  }
  return results.dataset.empty() ? results.model : results.model + " on " + results.dataset;
}

std::string devices_of(const Results& results) {
  std::vector<std::string> devices;
  for (const RunResult& run : results.runs) {
    for (const StageFigures& stage : run.stages) {
      if (std::ranges::count(devices, stage.device) == 0) {
        devices.push_back(stage.device);
      }
    }
  }
  if (devices.size() > 4) {
    return count_of(devices.size(), "device", "devices");
  }
  std::string list;
  for (const std::string& device : devices) {
    list += (list.empty() ? "" : ", ") + device;
  }
  return list;
}

Html page_header(const Results& results) {
  Html facts;
  if (results.synthetic) {
    facts += html("<li class='warning'>synthetic data</li>");
  }
  if (results.kind == Results::Kind::prediction) {
    facts += html("<li class='warning'>PREDICTION: nothing was run</li>");
  }
  for (const std::string& fact :
       {devices_of(results), count_of(results.batch_size, "sample a batch", "samples a batch"),
        count_of(results.test_samples, "test sample", "test samples")}) {
    facts += fact.empty() ? Html() : html("<li>{}</li>", fact);
  }
  return html("<header><p><b>millrace</b> {}</p><h1>{}</h1><ul>{}</ul></header>\n",
              purpose_of(results.kind), subject_of(results), facts);
}

Html page_footer(const Results& results) {
  Html options;
  for (const auto& [flag, value] : results.options) {
    options += html("<div><dt>{}</dt><dd>{}</dd></div>\n", flag, value);
  }
  return html(
      "<footer><details><summary>Options{}</summary><dl>\n{}</dl></details>"
      "<p>millrace {}</p></footer>\n",
      results.runs.size() > 1 ? " of the last run" : "", options, results.version);
}

Html sections_of(const Results& results) {
  if (results.kind == Results::Kind::study) {
    return html("{}{}", study_section(results), results_section(results));
  }
  const Html timeline = timeline_section(results);
  const Html balance = html("{}{}", stages_section(results), cuts_section(results));
  return results.has_trained() ? html("{}{}{}{}", results_section(results), curves_section(results),
                                      timeline, balance)
                               : html("{}{}{}", results_section(results), balance, timeline);
}

Html page_of(const Results& results) {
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
              subject_of(results), purpose_of(results.kind), Html{style_sheet()},
              page_header(results), sections_of(results), page_footer(results));
}

}  // namespace
}  // namespace report

std::string render_report(const std::filesystem::path& folder) {
  return report::page_of(report::read_results(folder)).markup;
}

}  // namespace millrace::experiments
