#include "experiments/results/summary.h"

#include <millrace/system.h>

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <numeric>

#include "experiments/cli/config.h"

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
      .fresh_accuracy = over_runs([](const Summary& run) { return run.fresh_accuracy; }),
      .speed_up = over_runs([&](const Summary& run) { return comparison.speed_up(run); }),
      .is_contended = std::ranges::any_of(
          runs, [&](const Summary* run) { return comparison.is_contended(*run); })};
}

/// Raise this when a key is removed or changes its meaning.
constexpr int kSummaryVersion = 1;

template <class Item>
Json list_or_null(const std::vector<Item>& list) {
  return list.empty() ? Json() : Json(list);
}

Json common_flags_json(const Config& config) {
  Json json;
  json["model"] = config.model;
  json["dtype"] = config.dtype;
  json["dataset"] = or_null(config.dataset);
  json["data"] = or_null(config.data.string());
  json["batch_size"] = config.batch_size;
  json["seed"] = config.seed;
  json["schedule"] = config.schedule();
  json["stages"] = config.auto_stages ? Json("auto") : or_null(config.stages);
  json["replicas"] = config.auto_replicas ? Json("auto") : or_null(config.replicas);
  json["balance"] = config.equal_balance ? Json("equal") : list_or_null(config.balance);
  json["devices"] = list_or_null(config.devices);
  json["plan"] = or_null(config.plan.string());
  json["threads"] = or_null(config.threads);
  json["microbatches"] = or_null(config.microbatches);
  json["max_microbatch_size"] = or_null(config.max_microbatch_size);
  json["chunks"] = or_null(config.chunks);
  json["recompute"] = config.recompute;
  json["memory_limit"] = or_null(config.memory_limit);
  json["online_delay"] = or_null(config.online_delay);
  json["online_damping"] = or_null(config.online_damping);
  json["online_reach"] = or_null(config.online_reach);
  json["online_ramp"] = or_null(config.online_ramp);
  json["cuda_graphs"] = config.cuda_graphs;
  json["cudnn_benchmark"] = config.cudnn_benchmark;
  json["kernels"] = config.kernels;
  json["tf32"] = or_null(config.tf32);
  json["link"] = config.link;
  json["layout"] = config.layout;
  json["optimizer"] = config.optimizer;
  json["momentum"] = or_null(config.momentum);
  json["weight_decay"] = or_null(config.weight_decay);
  json["clip_norm"] = or_null(config.clip_norm);
  json["timeout"] = or_null(config.timeout);
  json["alone"] = config.alone;
  json["out"] = or_null(config.out.string());
  json["overwrite"] = config.overwrite;
  json["trace"] = config.trace;
  json["config"] = or_null(config.config_file.string());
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

Json stages_json(const std::vector<StageStats>& stages) {
  Json json = Json::array();
  for (const StageStats& stage : stages) {
    json.push_back({{"busy_seconds", stage.busy_seconds},
                    {"waiting_seconds", stage.waiting_seconds},
                    {"graph_replays", stage.replays},
                    {"graph_captures", stage.captures}});
  }
  return json;
}

Json start_summary(std::string_view status) {
  Json json;
  json["format_version"] = kSummaryVersion;
  json["version"] = system_info().version;
  json["status"] = status;
  return json;
}

Json training_flags_json(const Config& config) {
  Json json = common_flags_json(config);
  json["init"] = or_null(config.init.string());
  json["init_partial"] = config.init_partial;
  json["samples"] = or_null(config.samples);
  json["test_samples"] = or_null(config.test_samples);
  json["normalize"] = config.normalize;
  json["mean"] = list_or_null(config.mean);
  json["std"] = list_or_null(config.stddev);
  json["freeze"] = list_or_null(config.freeze);
  json["loss"] = or_null(config.loss);
  json["label_smoothing"] = config.label_smoothing;
  json["augment"] = config.augment;
  json["resolution"] = config.given.contains("--resolution") ? Json(config.resolution) : Json();
  json["download"] = config.download;
  json["stream"] = config.stream;
  json["drop_last"] = config.drop_last;
  json["no_shuffle"] = config.no_shuffle;
  json["lr"] = config.lr;
  json["lr_schedule"] = config.lr_schedule;
  json["gamma"] = or_null(config.gamma);
  json["warmup_steps"] = config.warmup_steps;
  json["epochs"] = config.epochs;
  json["steps"] = or_null(config.steps);
  json["on_nonfinite"] = config.on_nonfinite;
  json["target_accuracy"] = or_null(config.target_accuracy);
  json["eval_every"] = or_null(config.eval_every);
  json["log_every"] = or_null(config.log_every);
  json["checkpoint_every"] = or_null(config.checkpoint_every);
  json["checkpoint_seconds"] = or_null(config.checkpoint_seconds);
  json["resume"] = config.resume;
  return json;
}

Json timing_flags_json(const Config& config) {
  Json json = common_flags_json(config);
  if (!config.stage_counts.empty()) {
    json["stages"] = config.stage_counts;
  }
  json["input_shape"] = list_or_null(config.input_shape);
  json["resolution"] = config.resolution;
  json["outputs"] = config.outputs;
  json["depth"] = or_null(config.depth);
  json["pool_every"] = or_null(config.pool_every);
  json["mode"] = config.mode;
  json["seconds"] = config.seconds;
  json["max_in_flight"] = or_null(config.max_in_flight);
  json["profile"] = or_null(config.profile.string());
  json["device_count"] = or_null(config.device_count);
  json["link_bandwidth"] = or_null(config.link_bandwidth);
  json["link_latency"] = or_null(config.link_latency);
  return json;
}

}  // namespace millrace::experiments
