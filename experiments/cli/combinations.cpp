#include "experiments/cli/combinations.h"

#include <millrace/error.h>

#include <fmt/format.h>

#include <algorithm>

#include "experiments/schedules.h"

namespace millrace::experiments {

void check_combinations(const Config& config, Program program) {
  const auto refuse_if = [](bool wrong, std::string_view flag, std::string_view needs) {
    if (wrong) {
      throw Inapplicable(
          fmt::format("{} applies only with {}; give that, or leave out {}", flag, needs, flag),
          std::string(flag), std::string(needs.substr(0, needs.find(' '))));
    }
  };
  const bool online = std::ranges::count(config.schedules, "online") > 0;
  refuse_if(config.momentum && config.optimizer != "sgd", "--momentum", "--optimizer sgd");
  refuse_if(config.gamma && config.lr_schedule != "step", "--gamma", "--lr-schedule step");
  refuse_if(config.drop_last && config.stream != "batches", "--drop-last", "--stream batches");
  refuse_if(config.init_partial && config.init.empty(), "--init-partial", "--init");
  refuse_if(config.equal_balance && !config.stages && config.stage_counts.empty(),
            "--balance equal", "--stages");
  refuse_if(!config.mean.empty() && config.stddev.empty(), "--mean", "--std");
  refuse_if(!config.stddev.empty() && config.mean.empty(), "--std", "--mean");
  refuse_if(config.label_smoothing > 0 && config.loss == "mse", "--label-smoothing",
            "--loss cross-entropy");
  refuse_if(config.resume && config.out.empty(), "--resume", "--out");
  refuse_if(!config.mirror.empty() && !config.download, "--mirror", "--download");
  refuse_if(config.download && config.data.empty(), "--download", "--data");
  refuse_if(config.download && config.dataset != "cifar10" && !config.dataset.ends_with("mnist"),
            "--download", "--dataset cifar10, mnist or fashion-mnist");
  const std::int64_t most = config.max_microbatch_size.value_or(config.batch_size);
  refuse_if(most < config.batch_size && program != Program::eval &&
                std::ranges::none_of(config.schedules, accumulates),
            "--max-microbatch-size", "--schedule online or an exact one");
  refuse_if(config.microbatches && most * *config.microbatches < config.batch_size,
            "--microbatches", "--max-microbatch-size large enough for them");
  refuse_if((config.replicas > 1 || config.auto_replicas) && program != Program::eval &&
                std::ranges::none_of(config.schedules, takes_replicas),
            "--replicas", "--schedule online or an exact, pipelined one");
  refuse_if(config.device_count && config.profile.empty(), "--device-count", "--profile");
  refuse_if(config.online_delay && !online, "--online-delay", "--schedule online");
  refuse_if(config.online_damping && !online, "--online-damping", "--schedule online");
  refuse_if(config.online_reach && !online, "--online-reach", "--schedule online");
  refuse_if(config.online_ramp && !online, "--online-ramp", "--schedule online");
  refuse_if(!config.tf32.empty() && config.dtype == "float64", "--tf32", "--dtype float32");
  refuse_if(config.link_bandwidth && config.profile.empty(), "--link-bandwidth", "--profile");
  refuse_if(config.link_latency && config.profile.empty(), "--link-latency", "--profile");
  refuse_if(config.depth && config.model != "pixelnet" && config.model != "framenet", "--depth",
            "--model pixelnet or framenet");
  refuse_if(config.pool_every && config.model != "framenet", "--pool-every", "--model framenet");
  for (const char* flag :
       {"--optimizer", "--momentum", "--weight-decay", "--clip-norm", "--recompute"}) {
    refuse_if(config.given.contains(flag) && config.mode != "train", flag, "--mode train");
  }

  const auto refuse_beside = [&](const char* flag, std::initializer_list<const char*> others) {
    for (const char* other : others) {
      if (config.given.contains(flag) && config.given.contains(other)) {
        throw Inapplicable(
            fmt::format("{} cannot apply beside {}; leave out one of them", other, flag), other,
            flag);
      }
    }
  };
  refuse_beside("--input-shape", {"--resolution"});
  refuse_beside("--resume", {"--overwrite"});
  refuse_beside("--seeds", {"--seed"});
  if (config.normalize) {
    refuse_beside("--mean", {"--normalize"});
  }
  for (const char* flag : {"--dataset", "--data"}) {
    if (is_timing(program)) {
      refuse_beside(flag, {"--resolution", "--input-shape", "--outputs"});
    }
  }
  refuse_beside("--profile", {"--dtype",     "--depth",          "--pool-every",   "--resolution",
                              "--outputs",   "--input-shape",    "--dataset",      "--data",
                              "--seed",      "--threads",        "--link",         "--layout",
                              "--optimizer", "--momentum",       "--weight-decay", "--mode",
                              "--seconds",   "--trace",          "--cuda-graphs",  "--kernels",
                              "--tf32",      "--cudnn-benchmark"});
}

bool is_superseded(const std::string& flag, const std::set<std::string>& command_line) {
  const std::vector<std::set<std::string>> rivals{{flag},
                                                  {"--epochs", "--steps"},
                                                  {"--seed", "--seeds"},
                                                  {"--normalize", "--mean"},
                                                  {"--normalize", "--std"},
                                                  {"--stages", "--plan"},
                                                  {"--balance", "--plan"},
                                                  {"--resume", "--overwrite"}};
  return std::ranges::any_of(rivals, [&](const std::set<std::string>& group) {
    return group.contains(flag) && std::ranges::any_of(group, [&](const std::string& rival) {
             return command_line.contains(rival);
           });
  });
}

std::optional<std::string> overruling_flag(const Setting& setting, const Config& command_line) {
  const std::vector<std::string>& schedules = command_line.schedules;
  // A file's micro-batches are meant for its exact schedule; `online` chooses its own.
  if (command_line.given.contains("--schedule") &&
      ((setting.flag == "--microbatches" && std::ranges::none_of(schedules, is_exact)) ||
       (setting.flag == "--chunks" && std::ranges::count(schedules, "interleaved") == 0))) {
    return "--schedule";
  }
  if (setting.flag == "--stages" && !command_line.balance.empty() &&
      setting.value != fmt::to_string(command_line.balance.size())) {
    return "--balance";
  }
  if (setting.flag == "--balance" && setting.value != "equal" &&
      command_line.given.contains("--stages") &&
      command_line.stages != std::ranges::count(setting.value, ',') + 1) {
    return "--stages";
  }
  return std::nullopt;
}

}  // namespace millrace::experiments
