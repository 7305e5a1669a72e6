#include "experiments/results/summary.h"

#include <millrace/system.h>

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <numeric>

#include "experiments/cli/config.h"
#include "experiments/cli/flags.h"

namespace millrace::experiments {
namespace {

Json run_json(const Summary& summary) {
  Json json = start_summary(summary.status);
  json["reason"] = summary.reason.empty() ? Json() : Json(summary.reason);
  json["diverged_at_step"] = write_fields(summary.diverged_at_step);
  json["seed"] = summary.config.seed;
  json["model"] = summary.config.model;
  json["dataset"] = summary.dataset;
  json["synthetic"] = summary.synthetic;
  json["schedule"] = summary.schedule;
  json["recompute"] = summary.recompute;
  json["stages"] = summary.plan.stages();
  json["replicas"] = summary.plan.replicas;
  json["processes"] = summary.processes;
  json["balance"] = summary.plan.balance;
  json["microbatches"] = summary.microbatches;
  const std::optional<OnlineRule>& online = summary.online;
  json["online"] = online ? Json{{"delay", online->delay_per_stage},
                                 {"damping", online->damping},
                                 {"reach", online->reach},
                                 {"ramp", online->ramp},
                                 {"trial_steps", summary.trial_steps}}
                          : Json();
  json["devices"] = summary.plan.devices;
  json["threads_per_stage"] = summary.state.threads_per_stage;
  json["steps"] = summary.state.steps;
  json["skipped_steps"] = summary.state.skipped_steps;
  json["samples_seen"] = summary.state.samples_seen;
  json["test_samples"] = summary.test_samples;
  json["test_accuracy"] = summary.test ? write_fields(summary.test->accuracy) : Json();
  json["test_loss"] = summary.test ? Json(summary.test->loss) : Json();
  json["fresh_accuracy"] = write_fields(summary.fresh_accuracy());
  json["train_seconds"] = summary.state.train_seconds;
  json["samples_per_second"] = write_fields(summary.samples_per_second());
  json["contention"] = summary.contention();
  const std::optional<Metrics> reached = summary.target_reached();
  json["seconds_to_target"] = reached ? Json(reached->seconds) : Json();
  json["samples_to_target"] = reached ? Json(reached->samples_seen) : Json();
  json["weights_saved"] = summary.weights_saved;
  json["checkpoint_saved"] = summary.checkpoint_saved;
  json["per_stage"] = write_fields(summary.state.stage_times);
  json["options"] = flags_json(Program::train, summary.config);
  return json;
}

Json group_json(const RunGroup& group) {
  Json json;
  json["schedule"] = group.schedule;
  json["stages"] = group.stages;
  json["microbatches"] = group.microbatches;
  json["runs"] = group.runs;
  json["completed"] = group.completed;
  const auto add = [&](const char* mean, const char* error, const Estimate& estimate) {
    json[mean] = write_fields(estimate.mean);
    json[error] = write_fields(estimate.error);
  };
  add("test_accuracy_mean", "test_accuracy_error", group.test_accuracy);
  add("difference_mean", "difference_error", group.difference);
  add("test_loss_mean", "test_loss_error", group.test_loss);
  add("loss_difference_mean", "loss_difference_error", group.loss_difference);
  add("fresh_accuracy_mean", "fresh_accuracy_error", group.fresh_accuracy);
  add("speed_up", "speed_up_error", group.speed_up);
  json["speed_up_contended"] = group.is_contended;
  return json;
}

/// Whether `folder_of_run` could have returned this name.
bool is_folder_of_run(std::string_view name) {
  for (const std::string_view suffix : {"-seed", "-stages"}) {
    const std::size_t digits = name.find_last_not_of("0123456789") + 1;
    if (digits < name.size() && name.substr(0, digits).ends_with(suffix)) {
      name = name.substr(0, digits - suffix.size());
    }
  }
  return is_schedule(name);
}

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
      .fresh_accuracy = over_runs([](const Summary& run) { return run.fresh_accuracy(); }),
      .speed_up = over_runs([&](const Summary& run) { return comparison.speed_up(run); }),
      .is_contended = std::ranges::any_of(
          runs, [&](const Summary* run) { return comparison.is_contended(*run); })};
}

/// Raise this when a key is removed or changes its meaning.
constexpr int kSummaryVersion = 1;

}  // namespace

std::string_view name_of(Status status) {
  constexpr std::array kNames{"running", "completed", "stopped", "diverged",
                              "failed",  "skipped",   "absent"};
  return kNames.at(static_cast<std::size_t>(status));
}

std::optional<double> Summary::samples_per_second() const {
  if (state.samples_seen == 0 || state.train_seconds <= 0) {
    return std::nullopt;
  }
  return static_cast<double>(state.samples_seen) / state.train_seconds;
}

std::optional<double> Summary::fresh_accuracy() const {
  const std::optional<Score> score = state.fresh ? state.fresh->score() : std::nullopt;
  return score ? score->accuracy : std::nullopt;
}

Status Comparison::status() const {
  if (std::ranges::count(runs, Status::stopped, &Summary::status) > 0) {
    return Status::stopped;
  }
  if (runs.size() < folders.size()) {
    return Status::running;
  }
  const auto trouble = std::ranges::find_if(runs, [](const Summary& run) {
    return run.status != Status::completed && run.status != Status::skipped;
  });
  return trouble == runs.end() ? Status::completed : trouble->status;
}

const Summary& Comparison::baseline_of(const Summary& run) const {
  return *std::ranges::find(runs, run.config.seed,
                            [](const Summary& each) { return each.config.seed; });
}

std::optional<double> Comparison::speed_up(const Summary& run) const {
  const Summary& baseline = baseline_of(run);
  if (baseline.status != Status::completed || run.status != Status::completed) {
    return std::nullopt;
  }
  // Both have seen the same samples.
  return baseline.state.train_seconds / run.state.train_seconds;
}

bool Comparison::is_contended(const Summary& run) const {
  return &run != &baseline_of(run) && speed_up(run) &&
         (run.is_contended() || baseline_of(run).is_contended());
}

std::string to_json(const Summary& summary) { return dump_json(run_json(summary)); }

std::string to_json(const Comparison& comparison) {
  Json json = start_summary(comparison.status());
  json["schedules"] = comparison.schedules;
  json["folders"] = comparison.folders;
  json["groups"] = Json::array();
  std::ranges::transform(groups_of(comparison), std::back_inserter(json["groups"]), group_json);
  json["runs"] = Json::array();
  for (const Summary& run : comparison.runs) {
    json["runs"].push_back(run_json(run));
    json["runs"].back()["speed_up"] = write_fields(comparison.speed_up(run));
    json["runs"].back()["speed_up_contended"] = comparison.is_contended(run);
  }
  return dump_json(json);
}

std::string folder_of_run(const Config& config) {
  if (!config.is_study()) {
    return config.schedule();
  }
  const bool has_count = !config.is_baseline && !config.stage_counts.empty();
  return fmt::format("{}{}-seed{}", config.schedule(),
                     has_count ? fmt::format("-stages{}", config.stages.value_or(0)) : "",
                     config.seed);
}

std::vector<std::string> compared_folders(std::string_view text) {
  const Json json = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  std::vector<std::string> folders;
  if (json.contains("runs") && json.contains("schedules")) {
    // A summary of release 0.1.0 has no list of folders. It has a folder for each schedule.
    for (const Json& name : json.value("folders", json["schedules"])) {
      // --overwrite clears these folders, so nothing else may pass.
      if (name.is_string() && is_folder_of_run(name.get<std::string>())) {
        folders.push_back(name.get<std::string>());
      }
    }
  }
  return folders;
}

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

Json start_summary(Status status) {
  Json json;
  json["format_version"] = kSummaryVersion;
  json["version"] = system_info().version;
  json["status"] = name_of(status);
  return json;
}

std::vector<PlanChunk> chunks_of(const Plan& plan) {
  std::vector<PlanChunk> chunks;
  std::span<const std::string> rest = plan.layers;
  for (const int count : plan.balance) {
    const std::size_t index = chunks.size();
    chunks.push_back(
        {plan.stage_of(static_cast<int>(index)), rest.first(count),
         index < plan.seconds.size() ? std::optional(plan.seconds[index]) : std::nullopt});
    rest = rest.subspan(count);
  }
  return chunks;
}

}  // namespace millrace::experiments
