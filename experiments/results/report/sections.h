#pragma once

#include "experiments/results/report/html.h"
#include "experiments/results/report/results.h"

// The parts of the page. One that has nothing to show is empty.

namespace millrace::experiments::report {

Html results_section(const Results& results);
/// A study's means, and their charts against the stages.
Html study_section(const Results& results);
Html curves_section(const Results& results);
Html timeline_section(const Results& results);
Html stages_section(const Results& results);
/// The cuts that millrace-balance compared.
Html cuts_section(const Results& results);

/// The text of report.css.
const char* style_sheet();

/// The class that gives an element the run's colour.
inline std::string colour_of(const RunResult& run) { return fmt::format("run{}", run.colour); }

/// A name after a swatch, for a legend.
inline Html legend_key(std::string_view style, std::string_view name) {
  return html("<span class='key'><i class='{}'></i>{}</span>", style, name);
}

inline Html legend_key(const RunResult& run) { return legend_key(colour_of(run), run.name); }

}  // namespace millrace::experiments::report
