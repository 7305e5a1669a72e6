#include "experiments/training/pipeline_options.h"

#include <millrace/error.h>
#include <millrace/system.h>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "experiments/cli/progress.h"
#include "runtime/comm/world.h"
#include "runtime/engine/resolved_options.h"
#include "runtime/schedule/cut.h"
#include "runtime/util/file.h"

namespace millrace::experiments {
namespace {

Optimizer optimizer_of(const Config& config) {
  const auto configured = [&](auto optimizer) -> Optimizer {
    optimizer.lr = config.lr;
    optimizer.weight_decay = config.weight_decay.value_or(optimizer.weight_decay);
    return optimizer;
  };
  if (config.optimizer == "sgd") {
    return configured(SGD{.momentum = config.momentum.value_or(0)});
  }
  if (config.optimizer == "adadelta") {
    return configured(Adadelta{});
  }
  return config.optimizer == "adamw" ? configured(AdamW{}) : configured(Adam{});
}

Link link_of(const Config& config) {
  if (config.link == "auto") {
    return Link::automatic;
  }
  return config.link == "nccl" ? Link::nccl : Link::copy;
}

Layout layout_of(const Config& config) {
  if (config.layout == "auto") {
    return Layout::automatic;
  }
  return config.layout == "contiguous" ? Layout::contiguous : Layout::channels_last;
}

}  // namespace

std::optional<int> microbatches_of(const Config& config) {
  if (config.microbatches || !config.max_microbatch_size) {
    return config.microbatches;
  }
  const int replicas = config.replicas.value_or(1);
  const auto needed = static_cast<int>(1 + ((config.batch_size - 1) / *config.max_microbatch_size));
  if (config.schedule() != kOnline.name) {
    return std::max(needed, replicas);
  }
  // A limit must not make the pieces larger than they would be without it.
  const int stages = config.stages.value_or(std::max(static_cast<int>(config.balance.size()), 2));
  const int usual =
      microbatches_for({.loss = cross_entropy}, stages, replicas, {config.batch_size});
  return needed > 1 ? std::optional(std::max(needed, usual)) : std::nullopt;
}

Options pipeline_options(const Config& config, int layers) {
  // The default damping and reach suit only each other.
  const OnlineRule usual = config.online_damping || config.online_reach
                               ? OnlineRule{.damping = 1, .reach = 1.5}
                               : OnlineRule();
  Options options{
      .stages = config.stages.value_or(0),
      .loss = cross_entropy,
      .optimizer = optimizer_of(config),
      .schedule = config.schedule(),
      .devices = config.devices,
      .balance = config.balance,
      .microbatches = microbatches_of(config).value_or(0),
      .chunks = config.chunks.value_or(0),
      .threads = config.threads.value_or(0),
      .seed = config.seed,
      .clip_norm = config.clip_norm.value_or(0),
      .recompute = config.recompute,
      .autocast_bfloat16 = config.dtype == "bfloat16",
      .on_nonfinite = config.on_nonfinite == "skip" ? OnNonFinite::skip : OnNonFinite::stop,
      .max_in_flight = config.max_in_flight.value_or(0),
      .online = {.delay_per_stage = config.online_delay.value_or(usual.delay_per_stage),
                 .damping = config.online_damping.value_or(usual.damping),
                 .reach = config.online_reach.value_or(usual.reach),
                 .ramp = config.online_ramp.value_or(usual.ramp)},
      .link = link_of(config),
      .layout = layout_of(config),
      .auto_stages = config.auto_stages,
      .memory_limit = config.memory_limit.value_or(0),
      .trace = config.trace,
      .cuda_graphs = config.cuda_graphs == "on",
      .own_kernels = config.kernels == "own",
      .replicas = config.replicas.value_or(0),
      .auto_replicas = config.auto_replicas,
      .alone = config.alone,
      .timeout = rank_options(config).timeout,
      .keep_outputs = false,
      .metric = count_correct};
  if (config.alone || rank() == 0) {
    // Shared, since the planner copies the options.
    options.on_planning = [display = std::make_shared<PlanningDisplay>()](
                              const std::string& progress) { (*display)(progress); };
  }
  // With too few layers the balance stays empty, and the library explains.
  const std::int64_t pieces = std::int64_t{options.stages} * default_chunks(options);
  if (config.equal_balance && pieces >= 1 && pieces <= layers) {
    options.balance = equal_balance(layers, static_cast<int>(pieces));
  }
  return options;
}

Choices choices_under(const Options& options, const Plan& plan, BatchSize size) {
  Choices choices{microbatches_for(options, plan.stages(), plan.replicas, size)};
  if (options.schedule == kOnline.name) {
    const auto pieces = static_cast<int>(std::min<std::int64_t>(choices.microbatches, size.rows));
    choices.online = options.online;
    choices.trial_steps = takes_trial_steps(options) && pieces > plan.replicas;
    choices.online->delay_per_stage = online_delay_per_stage(
        {.stages = plan.stages(), .delay_per_stage = options.online.delay_per_stage},
        (pieces + plan.replicas - 1) / plan.replicas);
  }
  return choices;
}

Options rank_options(const Config& config) {
  Options options{.alone = config.alone};
  if (config.timeout) {
    options.timeout = std::chrono::milliseconds(std::llround(1000 * *config.timeout));
  }
  return options;
}

int process_count(const Config& config) { return config.alone ? 1 : rank_count(); }

int processes_of(const Config& config, const Plan& plan) {
  return std::min(process_count(config), plan.stages() * plan.replicas);
}

std::vector<int> pids_on_this_host(const Config& config) {
  const World* const world = world_of(rank_options(config));
  if (world == nullptr) {
    return {::getpid()};
  }
  std::vector<int> pids;
  for (const RankInfo& member : world->rank_infos()) {
    if (member.host == world->rank_infos()[world->rank()].host) {
      pids.push_back(member.pid);
    }
  }
  return pids;
}

std::optional<Plan> read_plan(const Config& config) {
  if (config.plan.empty()) {
    return std::nullopt;
  }
  const std::string text = io::read_file(config.plan);
  try {
    return plan_from_json(text);
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(fmt::format("--plan {}: {}", config.plan.string(), error.what()));
  }
}

Options following(const Plan& plan, Options options, const Config& config) {
  const auto agrees = [](int wanted, int planned) { return wanted == planned || wanted == -1; };
  if (!options.balance.empty() && !std::ranges::equal(options.balance, plan.balance, agrees)) {
    throw InvalidArgument(
        fmt::format("--balance {} disagrees with the {} of --plan; leave out one of them",
                    fmt::join(options.balance, ","), fmt::join(plan.balance, ",")));
  }
  if (options.chunks != 0 && options.chunks != plan.chunks) {
    throw InvalidArgument(
        fmt::format("--chunks is {}, but the plan has {} a stage; make them agree", options.chunks,
                    plan.chunks));
  }
  options.balance = plan.balance;
  options.chunks = plan.chunks;
  options.auto_stages = options.auto_replicas = false;
  options.replicas = options.replicas > 0 ? options.replicas : plan.replicas;
  if (options.layout == Layout::automatic) {
    options.layout = plan.channels_last ? Layout::channels_last : Layout::contiguous;
  }
  const bool takes_its_choice = !plan.schedule.empty() && (options.schedule == kAutoSchedule ||
                                                           options.schedule == plan.schedule ||
                                                           !config.given.contains("--schedule"));
  if (takes_its_choice) {
    if (config.online_delay || config.online_damping || config.online_reach || config.online_ramp) {
      throw InvalidArgument(fmt::format(
          "the plan's schedule is '{}'; give --schedule online, or leave out the --online flags",
          plan.schedule));
    }
    options.schedule = kAutoSchedule;
    options = as_planned(options, plan);
  }
  return options;
}

}  // namespace millrace::experiments
