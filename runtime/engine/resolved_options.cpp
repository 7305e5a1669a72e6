#include "runtime/engine/resolved_options.h"

#include <millrace/error.h>

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "runtime/device/devices.h"
#include "runtime/stage/optimizer_settings.h"
#include "runtime/stage/stage_optimizer.h"

namespace millrace {
namespace {

/// In a micro-batch that the user has not asked for. Fewer make batch norm noisy and kernels slow.
constexpr int kFewestOnlineSamples = 16;
/// A smaller batch has a smaller learning rate too, and loses more time by a split than it gains
/// accuracy.
constexpr int kFewestSamplesToSplit = 64;
// Far beyond any use. They turn a slip of the finger into a message, not into a hang.
constexpr int kMostThreads = 4096;
constexpr int kLongestDelayPerStage = 1024;
constexpr int kMostReplicas = 4096;
constexpr int kMostUnlabelled = 65536;

template <class... Arguments>
void require(bool holds, fmt::format_string<Arguments...> otherwise, Arguments&&... arguments) {
  if (!holds) {
    throw InvalidArgument(fmt::format(otherwise, std::forward<Arguments>(arguments)...));
  }
}

void require_ranges(const Options& options) {
  for (const auto& [name, count] : {std::pair{"stages", options.stages},
                                    {"microbatches", options.microbatches},
                                    {"chunks", options.chunks},
                                    {"replicas", options.replicas},
                                    {"threads", options.threads},
                                    {"max_in_flight", options.max_in_flight}}) {
    require(count >= 0, "{} is {}; give at least 1, or 0 for the default", name, count);
  }
  require(options.memory_limit >= 0, "the memory limit is {}; give a number of bytes, or 0",
          options.memory_limit);
  require(!options.auto_stages || options.stages == 0,
          "stages is {}, but auto_stages is set; give only one of them", options.stages);
  require(!options.auto_replicas || options.replicas == 0,
          "replicas is {}, but auto_replicas is set; give only one of them", options.replicas);
  require(options.threads <= kMostThreads, "threads is {}; give at most {}", options.threads,
          kMostThreads);
  require(std::isfinite(options.clip_norm) && options.clip_norm >= 0,
          "the norm to clip to is {}; give a number above 0, or 0 for none", options.clip_norm);
  const OnlineRule& online = options.online;
  require(online.delay_per_stage >= 0 && online.delay_per_stage <= kLongestDelayPerStage,
          "the online delay per stage is {}; give 1 to {}, or 0 for the default",
          online.delay_per_stage, kLongestDelayPerStage);
  require(online.damping >= 0 && online.damping <= 1,
          "the online damping is {}; give a number from 0 to 1", online.damping);
  require(std::isfinite(online.reach) && online.reach >= 0,
          "the online reach is {}; give a number from 0 up", online.reach);
  require(online.ramp >= 0, "the online ramp is {}; give a number from 0 up", online.ramp);
  require(options.max_unlabelled >= 0 && options.max_unlabelled <= kMostUnlabelled,
          "max_unlabelled is {}; give 0 to {}", options.max_unlabelled, kMostUnlabelled);
  validate(options.optimizer);
}

std::vector<at::Device> choose_devices(const Options& options, const Plan& plan,
                                       const Cluster& cluster) {
  if (!options.devices.empty() || plan.devices.empty()) {
    return find_devices(options.devices, cluster.backend);
  }
  try {
    const int processes = cluster.world != nullptr ? cluster.world->size() : 1;
    return find_devices(devices_under(plan, options, processes), cluster.backend);
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(fmt::format(
        "in the plan's \"devices\", which the devices option overrides: {}", error.what()));
  }
}

int default_stages(const std::vector<at::Device>& devices, const World* world, int replicas) {
  if (world != nullptr) {
    return (world->size() + replicas - 1) / replicas;
  }
  const bool only_the_cpu = devices.size() == 1 && devices.front().is_cpu();
  return only_the_cpu ? kDefaultCpuStages : static_cast<int>(devices.size()) / replicas;
}

int count_stages(const Options& options, const Plan& plan, const Schedule& schedule, int wanted,
                 int layers) {
  if (!plan.balance.empty()) {
    require(plan.balance.size() % plan.chunks == 0,
            "the balance lists {} chunks, which do not make stages of {} chunks each; list "
            "stages x chunks chunks, or change the chunks",
            plan.balance.size(), plan.chunks);
    require(options.stages == 0 || options.stages == plan.stages(),
            "stages is {}, but the balance has {} chunks at {} a stage; make them agree",
            options.stages, plan.balance.size(), plan.chunks);
    return plan.stages();
  }
  if (options.stages > 0 || &schedule == &kSequential) {
    return std::max(options.stages, 1);
  }
  return std::max(1, std::min(wanted, layers / plan.chunks));
}

void require_enough_layers(int stages, int chunks, int layers) {
  require(layers > 1 || (stages == 1 && chunks == 1),
          "the model is one layer, so it allows only 1 stage; cuts fall between the children of a "
          "Sequential and of the plain sequences in it, never inside another module");
  if (chunks == 1) {
    require(stages <= layers,
            "{} stages are more than the model's {} layers; use at most {} stages", stages, layers,
            layers);
  }
  require(std::int64_t{stages} * chunks <= layers,
          "{} stages of {} chunks are more than the model's {} layers; use fewer of either", stages,
          chunks, layers);
}

void require_schedule_fits(const Options& options, const Schedule& schedule, int stages,
                           int chunks) {
  require(&schedule != &kSequential || stages == 1,
          "the schedule 'sequential' has one stage, not {}; '1f1b' gives its result on several",
          stages);
  require(!schedule.v_shaped || chunks == 2, "the schedule '{}' has two chunks a stage, not {}",
          schedule.name, chunks);
  require(&schedule == &kInterleaved || schedule.v_shaped || chunks == 1,
          "the schedule '{}' has one chunk a stage, not {}; 'interleaved' can have more",
          schedule.name, chunks);
  require(schedule.accumulates || options.microbatches <= 1,
          "the schedule '{}' takes one micro-batch a step, not {}; 'online' and '1f1b' take more",
          schedule.name, options.microbatches);
  require(schedule.accumulates || stages == 1 || options.clip_norm == 0,
          "the schedule '{}' cannot clip by the whole model's gradient; 'online' and '1f1b' can",
          schedule.name);
  require(options.max_unlabelled == 0 || &schedule == &kOnline,
          "the schedule '{}' takes no late labels; 'online' does", schedule.name);
  require(options.max_unlabelled == 0 || (options.loss && options.loss.needs_target()),
          "max_unlabelled is {}, but there is no loss that takes a target", options.max_unlabelled);
}

void require_replicas_fit(const Options& options, const Schedule& schedule, int replicas) {
  require(replicas >= 1 && replicas <= kMostReplicas, "replicas is {}; give 1 to {}", replicas,
          kMostReplicas);
  require(replicas == 1 || schedule.accumulates,
          "the schedule '{}' has one replica, not {}; 'online' and '1f1b' can have more",
          schedule.name, replicas);
  require(replicas == 1 || options.max_unlabelled == 0, "late labels need one replica, not {}",
          replicas);
  const int microbatches = microbatches_to_infer(options, replicas);
  require(replicas <= microbatches,
          "{} replicas cannot share out {} micro-batch(es); give at least {} micro-batches",
          replicas, microbatches, replicas);
}

}  // namespace

std::vector<std::string> devices_under(const Plan& plan, const Options& options, int processes) {
  if (!options.devices.empty() || plan.devices.empty()) {
    return options.devices;
  }
  if ((options.replicas == 0 || options.replicas == plan.replicas) && processes == 1) {
    return plan.devices;
  }
  return {std::ranges::count(plan.devices, "cpu") == std::ssize(plan.devices) ? "cpu" : "cuda"};
}

int default_chunks(const Options& options) {
  if (options.chunks > 0) {
    return options.chunks;
  }
  const auto is_v_shaped = [&](const Schedule* each) {
    return each->name == options.schedule && each->v_shaped;
  };
  if (std::ranges::any_of(all_schedules(), is_v_shaped)) {
    return 2;
  }
  return options.schedule == kInterleaved.name ? kDefaultInterleavedChunks : 1;
}

int microbatches_for(const Options& options, int stages, int replicas, BatchSize size) {
  if (options.microbatches > 0) {
    return options.microbatches;
  }
  const Schedule& schedule = find_schedule(options.schedule);
  if (&schedule != &kOnline) {
    return schedule.exact && &schedule != &kSequential ? kDefaultMicrobatches : 1;
  }
  const std::int64_t rows = size.rows / replicas;
  const std::int64_t samples = rows * size.samples_per_row;
  if (stages == 1 || !options.loss || samples < kFewestSamplesToSplit) {
    return replicas;
  }
  // With more, the delay that they save hardly shows. Language models feel it most.
  const std::int64_t each_stage = size.samples_per_row > 1 ? 4 : 2;
  const std::int64_t most = std::min(rows, each_stage * stages);
  return replicas * static_cast<int>(std::min(samples / kFewestOnlineSamples, most));
}

ResolvedOptions resolve(Options options, const Plan& plan, int layers, const Cluster& cluster) {
  if (options.schedule == kAutoSchedule) {
    require(!plan.schedule.empty(),
            "the schedule is 'auto', but the plan names none; get the plan from balance() with "
            "these options");
    options.schedule = plan.schedule;
    options.recompute = options.recompute || plan.recompute;
  }
  require_ranges(options);
  const Schedule& schedule = find_schedule(options.schedule);
  require(plan.chunks >= 1, "the plan has {} chunks a stage; give at least 1", plan.chunks);
  require(options.chunks == 0 || options.chunks == plan.chunks,
          "chunks is {}, but the plan has {} a stage; make them agree", options.chunks,
          plan.chunks);

  const int replicas = options.replicas > 0 ? options.replicas : plan.replicas;
  require_replicas_fit(options, schedule, replicas);

  const World* const world = cluster.world;
  const std::vector<at::Device> devices = choose_devices(options, plan, cluster);
  const int stages =
      count_stages(options, plan, schedule, default_stages(devices, world, replicas), layers);
  require_schedule_fits(options, schedule, stages, plan.chunks);
  require_enough_layers(stages, plan.chunks, layers);

  const bool names_gpus = std::ranges::any_of(
      options.devices, [](const std::string& name) { return name.starts_with("cuda:"); });
  Placement placement = world == nullptr
                            ? place_in_one_process(stages * replicas, devices, options.threads)
                            : place_across_ranks(world->rank_infos(), stages * replicas, devices,
                                                 !names_gpus, options.threads);
  placement.replicas = replicas;
  placement.chunks_per_stage = plan.chunks;
  placement.v_shaped = schedule.v_shaped;
  placement.rank = world == nullptr ? 0 : world->rank();
  require(options.link == Link::automatic ||
              !std::ranges::all_of(placement.devices, &at::Device::is_cpu),
          "a link of NCCL or peer copies needs GPUs, but all stages are on the CPU; leave it out");

  const bool is_plain_loop = stages == 1 && !schedule.exact && options.max_unlabelled == 0;
  const Schedule* const running = is_plain_loop ? &kSequential : &schedule;
  // An exact schedule learns from the norm whether any stage's gradient is not finite.
  const bool skips_by_norm = options.on_nonfinite == OnNonFinite::skip && running->exact;
  const Topology topology{.stages = stages,
                          .chunks_per_stage = plan.chunks,
                          .clips = options.clip_norm > 0 || skips_by_norm,
                          .delay_per_stage = options.online.delay_per_stage,
                          .replicas = replicas,
                          .max_unlabelled = options.max_unlabelled,
                          .v_shaped = schedule.v_shaped};
  // The first stage runs ahead of the last by its delay, plus a batch a stage to absorb jitter.
  const int lead = std::max(running->delay(topology, 0, 1), stages);
  return {.options = options,
          .placement = std::move(placement),
          .schedule = running,
          .trained_by = options.loss ? running : nullptr,
          .topology = topology,
          .max_in_flight = options.max_in_flight > 0 ? options.max_in_flight : lead + stages + 2};
}

OnlineRule ResolvedOptions::online_rule(int microbatches) const {
  OnlineRule rule = options.online;
  rule.delay_per_stage =
      online_delay_per_stage(topology, (microbatches + topology.replicas - 1) / topology.replicas);
  return rule;
}

Settings resolve_options(const Plan& plan, const Options& options, BatchSize size) {
  const ResolvedOptions resolved = resolve(options, plan, static_cast<int>(plan.layers.size()),
                                           {system_backend(), world_of(options)});
  const Placement& placement = resolved.placement;
  Settings settings{.stages = placement.stages(),
                    .replicas = placement.replicas,
                    .devices = placement.device_names(),
                    .ranks = placement.ranks,
                    .threads_per_cpu_stage = placement.threads_per_cpu_stage,
                    .microbatches = resolved.microbatches_for(size)};
  if (resolved.options.schedule == kOnline.name) {
    // A batch cannot be split into more micro-batches than it has rows.
    const auto count = static_cast<int>(std::min<std::int64_t>(settings.microbatches, size.rows));
    settings.online = resolved.online_rule(count);
    settings.takes_trial_steps = takes_trial_steps(options) && count > placement.replicas;
  }
  return settings;
}

}  // namespace millrace
