#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "experiments/results/report/html.h"
#include "experiments/results/report/report.h"

namespace millrace::experiments::report {

/// A run, with the name and the colour that it has on the page.
struct ShownRun {
  const Summary& summary;
  std::string name;
  /// One of report.css's colours; 0 is the baseline's grey.
  std::size_t colour = 1;
  std::optional<double> speed_up{};
  bool speed_up_contended = false;
};

/// What the sections of a page are drawn from.
struct Page {
  enum class Kind : std::uint8_t { training, comparison, study, balance, prediction };

  Kind kind;
  /// The run whose model, data and flags the header and the footer show.
  const Summary& settings;
  std::vector<ShownRun> runs;
  /// Null unless the page is of millrace-balance.
  const BalanceFigures* balance = nullptr;

  [[nodiscard]] bool has_trained() const { return balance == nullptr; }
};

// The sections of a page. One that has nothing to show is empty.

Html results_section(const Page& page);
/// A study's means, and their charts against the number of stages.
Html study_section(const Comparison& study);
Html curves_section(const Page& page);
Html timeline_section(const Page& page);
Html stages_section(const Page& page);
/// The cuts that millrace-balance compared.
Html cuts_section(const Page& page);

/// The text of report.css.
const char* style_sheet();

/// Each schedule of a comparison has its own colour.
inline std::size_t colour_in(const Comparison& comparison, const std::string& schedule) {
  return std::ranges::find(comparison.schedules, schedule) - comparison.schedules.begin();
}

/// The CSS class that gives an element that colour.
inline std::string colour_class(std::size_t colour) { return fmt::format("run{}", colour); }

/// A name after a swatch, for a legend.
inline Html legend_key(std::string_view style, std::string_view name) {
  return html("<span class='key'><i class='{}'></i>{}</span>", style, name);
}

inline Html legend_key(const ShownRun& run) {
  return legend_key(colour_class(run.colour), run.name);
}

}  // namespace millrace::experiments::report
