#include "experiments/training/pipeline_options.h"

#include <millrace/error.h>
#include <millrace/system.h>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "experiments/cli/console.h"
#include "experiments/results/summary.h"
#include "experiments/text.h"
#include "runtime/comm/control_channel.h"
#include "runtime/schedule/plans.h"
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
    return configured(SGD{.momentum = config.momentum.value_or(SGD().momentum)});
  }
  if (config.optimizer == "adadelta") {
    return configured(Adadelta{});
  }
  return config.optimizer == "adamw" ? configured(AdamW{}) : configured(Adam{});
}

/// Where a plan's workers are, and their threads.
Settings placement_of(const Config& config, const Plan& plan) {
  Options options = rank_options(config);
  options.schedule = "interleaved";  // It takes any plan.
  options.microbatches = plan.replicas;
  options.threads = config.threads.value_or(0);
  return resolve_options(plan, options);
}

std::string describe_processes(const Config& config, const Settings& placement) {
  if (config.ranks == nullptr) {
    return "";
  }
  const World& world = config.ranks->world();
  std::set<std::string> hosts;
  for (const int rank : placement.ranks) {
    hosts.insert(world.rank_infos()[rank].host);
  }
  return fmt::format(", in {} of {} processes on {}", placement.ranks.back() + 1, world.size(),
                     counted(std::ssize(hosts), "host"));
}

std::string describe_ranks(const Settings& placement, int stage) {
  std::set<int> ranks;
  for (int replica = 0; replica < placement.replicas; ++replica) {
    ranks.insert(placement.ranks[replica * placement.stages + stage]);
  }
  return placement.ranks.back() == 0
             ? ""
             : fmt::format(" of rank{} {}", ranks.size() > 1 ? "s" : "", fmt::join(ranks, ", "));
}

std::string describe_chunks(const Plan& plan, const Settings& placement) {
  std::string text;
  for (const auto& [stage, layers, seconds] : chunks_of(plan)) {
    text += fmt::format("\n  stage {} on {}{}: ", stage, plan.devices.at(stage),
                        describe_ranks(placement, stage));
    text += layers.size() == 1 ? fmt::format("layer {}", layers.front())
                               : fmt::format("layers {} to {}", layers.front(), layers.back());
    if (seconds) {
      text += fmt::format(", predicted {:.2f} ms a batch", 1000 * *seconds);
    }
  }
  return text;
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
  // A limit must not make the micro-batches larger than they would be without it.
  const int stages =
      config.stages.value_or(std::max(static_cast<int>(config.balance.size()), kDefaultCpuStages));
  const int usual =
      microbatches_for({.loss = cross_entropy}, stages, replicas, {config.batch_size});
  return needed > 1 ? std::optional(std::max(needed, usual)) : std::nullopt;
}

Options pipeline_options(const Config& config, int layers) {
  const OnlineRule usual =
      config.online_damping || config.online_reach ? kPartlyGivenRule : OnlineRule();
  Options options{.stages = config.stages.value_or(0),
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
                  .on_nonfinite = config.on_nonfinite,
                  .max_in_flight = config.max_in_flight.value_or(0),
                  .online = {.delay_per_stage = config.online_delay.value_or(usual.delay_per_stage),
                             .damping = config.online_damping.value_or(usual.damping),
                             .reach = config.online_reach.value_or(usual.reach),
                             .ramp = config.online_ramp.value_or(usual.ramp)},
                  .link = config.link,
                  .layout = config.layout,
                  .auto_stages = config.auto_stages,
                  .memory_limit = config.memory_limit.value_or(0),
                  .trace = config.trace,
                  .cuda_graphs = config.cuda_graphs,
                  .own_kernels = config.own_kernels,
                  .replicas = config.replicas.value_or(0),
                  .auto_replicas = config.auto_replicas,
                  .alone = config.alone,
                  .timeout = rank_options(config).timeout,
                  .keep_outputs = false,
                  .metric = count_correct,
                  .compile = config.compile};
  if (config.alone || rank() == 0) {
    // Shared, since the planner copies the options.
    options.on_planning = [display = std::make_shared<PlanningDisplay>()](
                              const std::string& progress) { (*display)(progress); };
  }
  // With too few layers the balance stays empty, and the library explains.
  const std::int64_t chunks = std::int64_t{options.stages} * default_chunks(options);
  if (config.equal_balance && chunks >= 1 && chunks <= layers) {
    options.balance = equal_balance(layers, static_cast<int>(chunks));
  }
  return options;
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
  if (config.ranks == nullptr) {
    return {::getpid()};
  }
  const World& world = config.ranks->world();
  std::vector<int> pids;
  for (const RankInfo& info : world.rank_infos()) {
    if (info.host == world.rank_infos()[world.rank()].host) {
      pids.push_back(info.pid);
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

Options with_choices_of(const Plan& plan, Options options) {
  if (options.schedule == kAutoSchedule) {
    options.schedule = plan.schedule;
    options.recompute = options.recompute || plan.recompute;
  }
  return options;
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
    options = with_choices_of(plan, options);
  }
  return options;
}

void require_work_for_all(const Config& config, Options options, int layers) {
  const int processes = process_count(config);
  if (processes == 1 || config.is_baseline || config.auto_stages || config.auto_replicas) {
    return;
  }
  if (options.schedule == kAutoSchedule) {
    // Whichever schedule wins has the same stages, and this one takes any cut.
    options.schedule = "interleaved";
    const auto listed = static_cast<int>(options.balance.size());
    options.chunks =
        std::max({options.chunks, options.stages > 0 ? listed / options.stages : 0, 1});
  }
  const Plan cut{.balance = options.balance,
                 .chunks = default_chunks(options),
                 .layers = std::vector<std::string>(layers)};
  const Settings placement = resolve_options(cut, options);
  if (placement.ranks.back() + 1 < processes) {
    throw InvalidArgument(fmt::format(
        "{} processes were started for {}{}; give more --stages or --replicas, or start fewer. "
        "With --alone each makes a run of its own",
        processes, counted(placement.stages, "stage"),
        placement.replicas > 1 ? fmt::format(" in {} replicas", placement.replicas) : ""));
  }
}

bool still_fits(const Plan& plan, const Config& config) try {
  const int layers = static_cast<int>(plan.layers.size());
  const Options asked = pipeline_options(config, layers);
  if (!config.plan.empty() || (config.schedule() == kAutoSchedule && plan.schedule.empty())) {
    return false;
  }
  const Options options = following(plan, asked, config);
  const Plan cut{.balance = plan.balance, .chunks = plan.chunks, .layers = plan.layers};
  return std::ssize(plan.devices) >= process_count(config) &&
         default_chunks({.schedule = options.schedule, .chunks = asked.chunks}) == plan.chunks &&
         resolve_options(cut, options).devices == plan.devices;
} catch (const InvalidArgument&) {
  return false;
}

int chunks_per_stage(const Config& config) {
  return default_chunks({.schedule = config.schedule(), .chunks = config.chunks.value_or(0)});
}

std::string describe_devices(const Config& config, const Plan& plan) {
  std::vector<std::string> devices;
  std::ranges::copy_if(plan.devices, std::back_inserter(devices), [&](const std::string& device) {
    return std::ranges::count(devices, device) == 0;
  });
  std::string text = fmt::format("{}", fmt::join(devices, ", "));
  const Settings placement = placement_of(config, plan);
  if (text != "cpu") {
    return text + describe_processes(config, placement);
  }
  text += fmt::format(", {} a stage{}", counted(placement.threads_per_cpu_stage, "thread"),
                      describe_processes(config, placement));
  if (const SystemInfo system = system_info(); config.devices.empty() && system.gpus == 0) {
    text += fmt::format(" (no GPU: {})", system.why_no_gpus);
  }
  return text;
}

std::string describe_schedule(const Options& options, const Plan& plan, BatchSize size) {
  std::string text =
      fmt::format("schedule  {}{}, {}", options.schedule, plan.schedule.empty() ? "" : " (chosen)",
                  counted(plan.stages(), "stage"));
  if (plan.chunks > 1) {
    text += fmt::format(" of {}", counted(plan.chunks, "chunk"));
  }
  if (plan.replicas > 1) {
    text += fmt::format(", {} replicas", plan.replicas);
  }
  const Settings settings = resolve_options(plan, options, size);
  if (settings.microbatches > 1) {
    text += fmt::format(", {} micro-batches", settings.microbatches);
  }
  text += options.recompute ? ", with recomputation" : "";
  if (const auto& online = settings.online; online && plan.stages() > 1) {
    text += fmt::format("\nrule      delay {} a stage, damping {}, reach {}, ramp {}{}",
                        online->delay_per_stage, online->damping, online->reach, online->ramp,
                        settings.takes_trial_steps ? ", trial steps" : "");
  }
  if (plan.advised_microbatches > 0) {
    text += fmt::format(
        "\nadvice    --microbatches {} is predicted to be faster, but changes what batch norm and "
        "dropout compute",
        plan.advised_microbatches);
  }
  return text;
}

std::string describe_placement(const Config& config, const Plan& plan) {
  return fmt::format(
      "devices   {}\ncut       {}{}", describe_devices(config, plan), fmt::join(plan.balance, ","),
      plan.balance.size() > 1 ? describe_chunks(plan, placement_of(config, plan)) : "");
}

std::string describe_plan(const Config& config, const Options& options, const Plan& plan,
                          BatchSize size) {
  return describe_schedule(options, plan, size) + "\n" + describe_placement(config, plan);
}

}  // namespace millrace::experiments
