#include <algorithm>
#include <cmath>

#include "experiments/results/report/html.h"
#include "experiments/results/report/sections.h"

namespace millrace::experiments::report {
namespace {

/// Nothing for a time that is unknown. `full` is the time that fills the width.
Html time_bar(const char* style, double seconds, double full) {
  if (!(seconds >= 0 && full > 0)) {
    return {};
  }
  return html("<div class='{0}' style='width:{1:.1f}%' title='{0}: {2}'></div>", style,
              100 * seconds / full, duration(seconds));
}

Html paired_bars(double predicted, double measured, double full) {
  return html("{}{}", time_bar("predicted", predicted, full), time_bar("measured", measured, full));
}

Html busy_bar(const StageFigures& stage) {
  const double total = stage.busy + stage.waiting;
  if (!(total > 0)) {
    return {};
  }
  return html("<div class='stacked'>{}{}</div>", time_bar("busy", stage.busy, total),
              time_bar("waiting", stage.waiting, total));
}

std::string range_of(const Chunk& chunk) {
  const std::vector<std::string>& layers = chunk.layers;
  return layers.size() == 1 ? layers.front() : layers.front() + " to " + layers.back();
}

std::string layers_on(const RunResult& run, std::size_t stage) {
  std::string ranges;
  for (const Chunk& chunk : run.chunks) {
    if (chunk.stage == stage) {
      ranges += (ranges.empty() ? "" : ", ") + range_of(chunk);
    }
  }
  return ranges;
}

/// The model from left to right: a cell for each layer, and a gap at each cut.
Html cut_strip(const RunResult& run) {
  Html chunks;
  std::size_t layers = 0;
  for (const Chunk& chunk : run.chunks) {
    layers += chunk.layers.size();
    Html cells;
    for (const std::string& layer : chunk.layers) {
      cells += html("<i title='layer {}, on stage {}'></i>", layer, chunk.stage);
    }
    chunks += html("<div style='flex:{}'><p>{}</p><span><b>stage </b>{}</span></div>\n",
                   chunk.layers.size(), cells, chunk.stage);
  }
  if (chunks.empty()) {
    return {};
  }
  return html("<div class='cut{}{}'>{}</div>", run.chunks.size() > 16 ? " many-chunks" : "",
              layers > 128 ? " many-layers" : "", chunks);
}

Html stage_table(const RunResult& run, bool has_trained) {
  double longest = 0;
  for (const StageFigures& stage : run.stages) {
    longest = std::fmax(longest, std::fmax(stage.predicted, stage.measured));
  }
  std::vector<Cells> rows;
  for (const StageFigures& stage : run.stages) {
    rows.push_back(
        {html("{}", rows.size()), text(stage.device), text(layers_on(run, rows.size())),
         text(duration(stage.predicted)), text(duration(stage.measured)),
         text(duration(stage.busy)), text(duration(stage.waiting)),
         text(percent(stage.busy / (stage.busy + stage.waiting), 0)),
         has_trained ? busy_bar(stage) : paired_bars(stage.predicted, stage.measured, longest),
         text(byte_size(stage.predicted_bytes)), text(byte_size(stage.measured_bytes))});
  }
  return table({{"Stage", "label"},
                {"Device", "label"},
                {"Layers", "words"},
                {has_trained ? "Predicted, a batch" : "Predicted"},
                {"Measured"},
                {"Busy"},
                {"Waiting"},
                {"Share busy"},
                {"", "bars"},
                {"Predicted memory"},
                {"Measured memory"}},
               rows);
}

Html bar_legend(const Results& results) {
  const auto key = [](const char* name) { return legend_key(name, name); };
  if (results.has_trained()) {
    return html("<p class='legend'>{}{}</p>", key("busy"), key("waiting"));
  }
  return html("<p class='legend run1'>{}{}</p>", key("predicted"),
              results.kind == Results::Kind::prediction ? Html() : key("measured"));
}

}  // namespace

Html stages_section(const Results& results) {
  Html figures;
  for (const RunResult& run : results.runs) {
    // A baseline has nothing to balance.
    if (run.stages.size() > (results.kind == Results::Kind::comparison ? 1 : 0)) {
      figures +=
          html("<figure class='card {}'><figcaption>{}</figcaption>{}{}</figure>\n", colour_of(run),
               legend_key(run), cut_strip(run), stage_table(run, results.has_trained()));
    }
  }
  return section("Stage balance",
                 results.has_trained()
                     ? "The cut, layer by layer. Busy and waiting times include the tests."
                     : "The cut, layer by layer, and each stage's work in one step.",
                 figures.empty() ? figures : html("{}{}", bar_legend(results), figures));
}

Html cuts_section(const Results& results) {
  if (results.cuts.size() < 2) {
    return {};
  }
  double longest = 0;
  for (const TriedCut& cut : results.cuts) {
    longest = std::fmax(longest, std::fmax(cut.predicted, cut.measured));
  }
  std::vector<Cells> rows;
  for (const TriedCut& cut : results.cuts) {
    rows.push_back({text(cut.name), text(cut.balance), text(duration(cut.predicted)),
                    text(duration(cut.measured)),
                    text(cut.fits ? factor(cut.slowdown) : "does not fit"),
                    paired_bars(cut.predicted, cut.measured, longest)});
  }
  const Html cuts = table({{"Cut", "label"},
                           {"Layers in each chunk", "words"},
                           {"Predicted"},
                           {"Measured"},
                           {"Relative"},
                           {"", "bars"}},
                          rows);
  return section("Other cuts", "The time of a step; shorter is better.",
                 html("{}<div class='card run1'>{}</div>", bar_legend(results), cuts));
}

}  // namespace millrace::experiments::report
