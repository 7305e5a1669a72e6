#include "experiments/output/summary.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "experiments/output/groups.h"
#include "experiments/output/json.h"
#include "experiments/schedules.h"
#include "experiments/training/pipeline_options.h"

namespace millrace::experiments {
namespace {

Json run_json(const Summary& summary) {
  Json json = start_summary(name_of(summary.status));
  json["reason"] = or_null(summary.reason);
  json["diverged_at_step"] = or_null(summary.diverged_at_step);
  json["seed"] = summary.config.seed;
  json["model"] = summary.config.model;
  json["dataset"] = summary.dataset;
  json["synthetic"] = summary.synthetic;
  json["schedule"] = summary.schedule;
  json["recompute"] = summary.recompute;
  json["stages"] = summary.plan.stages();
  json["replicas"] = summary.plan.replicas;
  json["processes"] = processes_of(summary.config, summary.plan);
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
  json["threads_per_stage"] = summary.threads_per_stage;
  json["steps"] = summary.steps;
  json["skipped_steps"] = summary.skipped_steps;
  json["samples_seen"] = summary.samples_seen;
  json["test_samples"] = summary.test_samples;
  json["test_accuracy"] = summary.test ? or_null(summary.test->accuracy) : Json();
  json["test_loss"] = summary.test ? Json(summary.test->loss) : Json();
  json["fresh_accuracy"] = or_null(summary.fresh_accuracy);
  json["train_seconds"] = summary.train_seconds;
  json["samples_per_second"] = or_null(summary.samples_per_second());
  json["contention"] = summary.contention;
  const std::optional<Metrics>& reached = summary.target_reached;
  json["seconds_to_target"] = reached ? Json(reached->seconds) : Json();
  json["samples_to_target"] = reached ? Json(reached->samples_seen) : Json();
  json["weights_saved"] = summary.weights_saved;
  json["checkpoint_saved"] = summary.checkpoint_saved;
  json["per_stage"] = stages_json(summary.stage_times);
  json["options"] = training_flags_json(summary.config);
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
    json[mean] = or_null(estimate.mean);
    json[error] = or_null(estimate.error);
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

/// Whether `folder_of_run` could have given it.
bool is_folder_of_run(std::string_view name) {
  for (const std::string_view suffix : {"-seed", "-stages"}) {
    const std::size_t digits = name.find_last_not_of("0123456789") + 1;
    if (digits < name.size() && name.substr(0, digits).ends_with(suffix)) {
      name = name.substr(0, digits - suffix.size());
    }
  }
  return is_schedule(name);
}

}  // namespace

std::string_view name_of(Status status) {
  constexpr std::array kNames{"running", "completed", "stopped", "diverged", "failed", "skipped"};
  return kNames.at(static_cast<std::size_t>(status));
}

std::optional<double> Summary::samples_per_second() const {
  if (samples_seen == 0 || train_seconds <= 0) {
    return std::nullopt;
  }
  return static_cast<double>(samples_seen) / train_seconds;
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
  return baseline.train_seconds / run.train_seconds;
}

bool Comparison::is_contended(const Summary& run) const {
  return &run != &baseline_of(run) && speed_up(run) &&
         (run.is_contended() || baseline_of(run).is_contended());
}

std::string to_json(const Summary& summary) { return dump_json(run_json(summary)); }

std::string to_json(const Comparison& comparison) {
  Json json = start_summary(name_of(comparison.status()));
  json["schedules"] = comparison.schedules;
  json["folders"] = comparison.folders;
  json["groups"] = Json::array();
  std::ranges::transform(groups_of(comparison), std::back_inserter(json["groups"]), group_json);
  json["runs"] = Json::array();
  for (const Summary& run : comparison.runs) {
    json["runs"].push_back(run_json(run));
    json["runs"].back()["speed_up"] = or_null(comparison.speed_up(run));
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
    // A summary without a list of folders has one for each schedule.
    for (const Json& name : json.value("folders", json["schedules"])) {
      // --overwrite clears these folders, so nothing else may pass.
      if (name.is_string() && is_folder_of_run(name.get<std::string>())) {
        folders.push_back(name.get<std::string>());
      }
    }
  }
  return folders;
}

}  // namespace millrace::experiments
