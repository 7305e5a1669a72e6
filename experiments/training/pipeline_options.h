#pragma once

#include <millrace/options.h>
#include <millrace/plan.h>

#include <optional>
#include <string>

#include "experiments/cli/config.h"

namespace millrace::experiments {

/// What `--microbatches` or `--max-microbatch-size` asks for.
std::optional<int> microbatches_of(const Config& config);

/// Resolves the flags of a single run into the library's options, for a model of that many layers.
/// The library checks the values. Callers replace the loss, and add the schedule of the rate.
Options pipeline_options(const Config& config, int layers);

/// Only the options that say which job to join.
Options rank_options(const Config& config);
/// The number of processes that the launcher started, and the number that get a stage of the plan.
int process_count(const Config& config);
int processes_of(const Config& config, const Plan& plan);
/// The ids of the job's processes on this host.
std::vector<int> pids_on_this_host(const Config& config);

/// Reads the file of `--plan`, if given. Throws InvalidArgument.
std::optional<Plan> read_plan(const Config& config);

/// Replaces the schedule "auto" with what the planner has chosen.
Options with_choices_of(const Plan& plan, Options options);

/// Changes `options` so that `balance()` keeps the plan's cut. It also keeps a schedule that the
/// planner chose, unless `--schedule` names another. `--layout`, `--devices` and `--replicas` win
/// over the plan. Throws InvalidArgument if `--balance` disagrees.
Options following(const Plan& plan, Options options, const Config& config);

/// Throws InvalidArgument if a process would get no stage of a model with that many layers.
void require_work_for_all(const Config& config, Options options, int layers);
/// Whether the flags allow a checkpoint's plan, and would put its stages where they were.
bool still_fits(const Plan& plan, const Config& config);

int chunks_per_stage(const Config& config);
// For the terminal. No text ends in a newline.

std::string describe_devices(const Config& config, const Plan& plan);
/// Names the schedule and its settings, and adds any advice of the planner.
std::string describe_schedule(const Options& options, const Plan& plan, BatchSize size);
/// The devices and the cut, with a line for each chunk.
std::string describe_placement(const Config& config, const Plan& plan);
/// The schedule and the placement.
std::string describe_plan(const Config& config, const Options& options, const Plan& plan,
                          BatchSize size);

}  // namespace millrace::experiments
