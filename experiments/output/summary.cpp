#include "experiments/output/summary.h"

#include <algorithm>
#include <array>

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
  json["devices"] = summary.plan.devices;
  json["threads_per_stage"] = summary.threads_per_stage;
  json["steps"] = summary.steps;
  json["skipped_steps"] = summary.skipped_steps;
  json["samples_seen"] = summary.samples_seen;
  json["test_samples"] = summary.test_samples;
  json["test_accuracy"] = summary.test ? or_null(summary.test->accuracy) : Json();
  json["test_loss"] = summary.test ? Json(summary.test->loss) : Json();
  json["train_seconds"] = summary.train_seconds;
  json["samples_per_second"] = or_null(summary.samples_per_second());
  json["contention"] = summary.contention;
  const std::optional<Metrics>& reached = summary.target_reached;
  json["seconds_to_target"] = reached ? Json(reached->seconds) : Json();
  json["samples_to_target"] = reached ? Json(reached->samples_seen) : Json();
  json["weights_saved"] = summary.weights_saved;
  json["per_stage"] = stages_json(summary.stage_times);
  json["options"] = training_flags_json(summary.config);
  return json;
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
  if (runs.size() < schedules.size()) {
    return Status::running;
  }
  const auto trouble = std::ranges::find_if(runs, [](const Summary& run) {
    return run.status != Status::completed && run.status != Status::skipped;
  });
  return trouble == runs.end() ? Status::completed : trouble->status;
}

std::optional<double> Comparison::speed_up(const Summary& run) const {
  const Summary& baseline = runs.front();
  if (baseline.status != Status::completed || run.status != Status::completed) {
    return std::nullopt;
  }
  // Both have seen the same samples.
  return baseline.train_seconds / run.train_seconds;
}

bool Comparison::is_contended(const Summary& run) const {
  return &run != &runs.front() && speed_up(run) &&
         (run.is_contended() || runs.front().is_contended());
}

std::string to_json(const Summary& summary) { return dump_json(run_json(summary)); }

std::string to_json(const Comparison& comparison) {
  Json json = start_summary(name_of(comparison.status()));
  json["schedules"] = comparison.schedules;
  json["runs"] = Json::array();
  for (const Summary& run : comparison.runs) {
    json["runs"].push_back(run_json(run));
    json["runs"].back()["speed_up"] = or_null(comparison.speed_up(run));
    json["runs"].back()["speed_up_contended"] = comparison.is_contended(run);
  }
  return dump_json(json);
}

std::vector<std::string> compared_schedules(std::string_view text) {
  const Json json = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  std::vector<std::string> schedules;
  if (json.contains("runs") && json.contains("schedules")) {
    for (const Json& name : json["schedules"]) {
      // These name folders that --overwrite clears, so nothing else may pass.
      if (name.is_string() && is_schedule(name.get<std::string>())) {
        schedules.push_back(name.get<std::string>());
      }
    }
  }
  return schedules;
}

}  // namespace millrace::experiments
