#include "experiments/results/report/results.h"

#include <millrace/error.h>

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "experiments/results/report/files.h"

namespace millrace::experiments::report {
namespace {

namespace fs = std::filesystem;

const Document& item(const Document& list, std::size_t index) {
  static const Document kNull;
  return index < items(list).size() ? list[index] : kNull;
}

double number_at(const Document& object, const char* key) { return number_of(member(object, key)); }

std::string text_at(const Document& object, const char* key) {
  return text_of(member(object, key));
}

/// As it would be typed after a flag.
std::string flag_value(const Document& value) {
  if (!value.is_array()) {
    return value.is_string() ? text_of(value) : value.dump();
  }
  std::string list;
  for (const Document& each : value) {
    list += (list.empty() ? "" : ",") + flag_value(each);
  }
  return list;
}

std::vector<StageFigures> stages_of(const Document& summary) {
  std::vector<StageFigures> stages;
  const Document& devices = member(summary, "devices");
  const Document& per_stage = member(summary, "per_stage");
  // The devices are listed replica by replica.
  const double replicas = number_at(summary, "replicas");
  const auto in_one = static_cast<std::size_t>(static_cast<double>(items(devices).size()) /
                                               (replicas > 1 ? replicas : 1));
  for (std::size_t stage = 0; stage < std::max(in_one, items(per_stage).size()); ++stage) {
    const Document& figures = item(per_stage, stage);
    stages.push_back({.device = text_of(item(devices, stage)),
                      .predicted = number_at(figures, "predicted_step_ms") / 1000,
                      .measured = number_at(figures, "measured_step_ms") / 1000,
                      .busy = number_at(figures, "busy_seconds"),
                      .waiting = number_at(figures, "waiting_seconds"),
                      .predicted_bytes = number_at(figures, "predicted_bytes"),
                      .measured_bytes = number_at(figures, "measured_bytes")});
  }
  return stages;
}

/// Adds the chunks, and the plan's predictions for stages that have none.
void add_plan(RunResult& run, const Document& plan) {
  const Document::array_t& layers = items(member(plan, "layers"));
  std::vector<double> predicted(run.stages.size());
  std::size_t next_layer = 0;
  for (const Document& count : items(member(plan, "balance"))) {
    if (run.stages.empty() || next_layer == layers.size() || !(number_of(count) >= 1)) {
      break;
    }
    Chunk chunk{.stage = run.chunks.size() % run.stages.size()};
    while (next_layer < layers.size() && std::ssize(chunk.layers) < number_of(count)) {
      chunk.layers.push_back(text_of(layers[next_layer++]));
    }
    predicted[chunk.stage] += number_of(item(member(plan, "seconds"), run.chunks.size()));
    run.chunks.push_back(std::move(chunk));
  }
  for (std::size_t stage = 0; stage < run.stages.size(); ++stage) {
    if (std::isnan(run.stages[stage].predicted) && predicted[stage] > 0) {
      run.stages[stage].predicted = predicted[stage];
    }
  }
}

RunResult run_of(const Document& summary) {
  return {.name = text_at(summary, "schedule"),
          .status = summary.is_object() ? text_at(summary, "status") : "absent",
          .reason = text_at(summary, "reason"),
          .stage_count = number_at(summary, "stages"),
          .replicas = number_at(summary, "replicas"),
          .microbatches = number_at(summary, "microbatches"),
          .samples = number_at(summary, "samples_seen"),
          .seconds = number_at(summary, "train_seconds"),
          .samples_per_second = number_at(summary, "samples_per_second"),
          .speed_up = number_at(summary, "speed_up"),
          .speed_up_contended = member(summary, "speed_up_contended") == true,
          .contention = number_at(summary, "contention"),
          .seconds_to_target = number_at(summary, "seconds_to_target"),
          .test_accuracy = number_at(summary, "test_accuracy"),
          .test_loss = number_at(summary, "test_loss"),
          .fresh_accuracy = number_at(summary, "fresh_accuracy"),
          .stages = stages_of(summary)};
}

void add_files(RunResult& run, const fs::path& folder) {
  run.evaluations = read_metrics(folder / "metrics.csv");
  run.train_rows = read_metrics(folder / "train.csv");
  run.tracks = read_tracks(folder / "timeline.json");
  add_plan(run, read_json(folder / "plan.json"));
}

std::vector<RunResult> compared_runs(const Document& summary, const fs::path& folder) {
  const Document& schedules = member(summary, "schedules");
  const Document& summaries = member(summary, "runs");
  std::vector<RunResult> runs;
  for (std::size_t index = 0; index < std::max(items(schedules).size(), items(summaries).size());
       ++index) {
    RunResult& run = runs.emplace_back(run_of(item(summaries, index)));
    run.colour = index;
    // What was asked for names the folder. Under "auto" that is not what ran.
    const std::string asked =
        index < items(schedules).size() ? text_of(item(schedules, index)) : run.name;
    run.name = run.name.empty() || run.name == asked ? asked : asked + " (" + run.name + ")";
    if (asked.find_first_of("/.") == std::string::npos) {
      add_files(run, folder / asked);
    }
  }
  return runs;
}

void add_study(Results& results, const Document& summary) {
  const Document::array_t& schedules = items(member(summary, "schedules"));
  const auto colour_for = [&](const Document& schedule) {
    return static_cast<std::size_t>(std::ranges::find(schedules, schedule) - schedules.begin());
  };
  for (const Document& folder : items(member(summary, "folders"))) {
    const Document& own = item(member(summary, "runs"), results.runs.size());
    RunResult& run = results.runs.emplace_back(run_of(own));
    run.name = text_of(folder);
    run.colour = own.is_object() ? colour_for(member(member(own, "options"), "schedule")) : 0;
  }
  for (const Document& group : items(member(summary, "groups"))) {
    const auto mean = [&](const char* value, const char* error) {
      return Mean{number_at(group, value), number_at(group, error)};
    };
    results.groups.push_back({.schedule = text_at(group, "schedule"),
                              .colour = colour_for(member(group, "schedule")),
                              .stage_count = number_at(group, "stages"),
                              .microbatches = number_at(group, "microbatches"),
                              .runs = number_at(group, "runs"),
                              .completed = number_at(group, "completed"),
                              .test_accuracy = mean("test_accuracy_mean", "test_accuracy_error"),
                              .difference = mean("difference_mean", "difference_error"),
                              .test_loss = mean("test_loss_mean", "test_loss_error"),
                              .speed_up = mean("speed_up", "speed_up_error"),
                              .speed_up_contended = member(group, "speed_up_contended") == true});
  }
}

void add_setup(Results& results, const Document& summary) {
  const Document& options = member(summary, "options");
  results.model = text_at(summary, "model");
  results.dataset = text_at(summary, "dataset");
  results.synthetic = member(summary, "synthetic") == true;
  results.batch_size = number_at(results.has_trained() ? options : summary, "batch_size");
  results.test_samples = number_at(summary, "test_samples");
  results.target_accuracy = number_at(options, "target_accuracy");
  for (const auto& option : options.items()) {
    if (!option.value().is_null() && option.value() != false) {
      std::string flag = "--" + option.key();
      std::ranges::replace(flag, '_', '-');
      results.options.emplace_back(flag, flag_value(option.value()));
    }
  }
}

void add_balance(Results& results, const Document& summary) {
  results.kind =
      member(summary, "prediction") == true ? Results::Kind::prediction : Results::Kind::balance;
  results.predicted_step = number_at(summary, "predicted_step_ms") / 1000;
  results.measured_step = number_at(summary, "measured_step_ms") / 1000;
  results.bottleneck = number_at(summary, "bottleneck");
  results.idle_share = number_at(summary, "idle_share");
  for (const Document& cut : items(member(summary, "strategies"))) {
    results.cuts.push_back({.name = text_at(cut, "name"),
                            .balance = flag_value(member(cut, "balance")),
                            .fits = member(cut, "fits") != false,
                            .predicted = number_at(cut, "predicted_step_ms") / 1000,
                            .measured = number_at(cut, "measured_step_ms") / 1000,
                            .slowdown = number_at(cut, "slowdown")});
  }
}

}  // namespace

Results read_results(const fs::path& folder) {
  const fs::path file = folder / "summary.json";
  const Document summary = read_json(file);
  if (!summary.is_object()) {
    throw InvalidArgument(
        fmt::format("cannot make a report: {} is missing or damaged", file.string()));
  }
  Results results{.version = text_at(summary, "version")};
  if (summary.contains("runs")) {
    if (items(member(summary, "folders")).size() > items(member(summary, "schedules")).size()) {
      results.kind = Results::Kind::study;
      add_study(results, summary);
    } else {
      results.kind = Results::Kind::comparison;
      results.runs = compared_runs(summary, folder);
    }
    // The last, because the baseline has lost the pipeline's flags.
    add_setup(results, item(summary["runs"], items(summary["runs"]).size() - 1));
    return results;
  }
  add_files(results.runs.emplace_back(run_of(summary)), folder);
  if (summary.contains("predicted_step_ms")) {
    add_balance(results, summary);
  }
  add_setup(results, summary);
  return results;
}

}  // namespace millrace::experiments::report
