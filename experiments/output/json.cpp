#include "experiments/output/json.h"

#include <millrace/system.h>

namespace millrace::experiments {
namespace {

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
