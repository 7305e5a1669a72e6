#pragma once

#include <millrace/options.h>
#include <millrace/plan.h>

#include <optional>

#include "experiments/config.h"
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
struct Choices {
  int microbatches = 1;
  /// Only under "online".
  std::optional<OnlineRule> online{};
  bool trial_steps = false;
};
Choices choices_under(const Options& options, const Plan& plan, BatchSize size);

}  // namespace millrace::experiments
