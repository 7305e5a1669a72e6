#pragma once

#include <millrace/options.h>
#include <millrace/plan.h>

#include <optional>
#include <string>

#include "experiments/cli/config.h"
#include "runtime/engine/resolved_options.h"

namespace millrace::experiments {

/// What `--microbatches` or `--max-microbatch-size` asks for.
std::optional<int> microbatches_of(const Config& config);

/// The flags of a single run in the library's terms, for a model of that many layers. The library
/// checks the values. The loss is cross-entropy, and the rate is constant.
Options pipeline_options(const Config& config, int layers);

/// Just those for `world_of`.
Options rank_options(const Config& config);
/// Those that were started, and those of them that the plan has a stage for.
int process_count(const Config& config);
int processes_of(const Config& config, const Plan& plan);
/// Of the job's processes.
std::vector<int> pids_on_this_host(const Config& config);

/// From `--plan`, if given. Throws InvalidArgument.
std::optional<Plan> read_plan(const Config& config);

/// Options with which `balance()` keeps to the plan. Its cut is binding, and so is a schedule that
/// it chose, unless `--schedule` names another; `--layout`, `--devices` and `--replicas` win over
/// its own. Throws InvalidArgument if `--balance` disagrees.
Options following(const Plan& plan, Options options, const Config& config);

/// What the defaults come to for a full batch.
struct ScheduleSettings {
  int microbatches = 1;
  /// Only under "online".
  std::optional<OnlineRule> online{};
  bool trial_steps = false;
};
ScheduleSettings schedule_settings(const Options& options, const Plan& plan, BatchSize size);

// For the terminal. No text ends in a newline.

std::string describe_devices(const Config& config, const Plan& plan);
/// A line, and another if the planner has advice.
std::string describe_schedule(const Options& options, const Plan& plan, BatchSize size);
/// The devices and the cut, with a line for each chunk.
std::string describe_placement(const Config& config, const Plan& plan);
/// The schedule and the placement.
std::string describe_plan(const Config& config, const Options& options, const Plan& plan,
                          BatchSize size);

}  // namespace millrace::experiments
