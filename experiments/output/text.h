#pragma once

#include <millrace/plan.h>

#include <string>

#include "experiments/config.h"
#include "experiments/output/metrics.h"
#include "experiments/output/summary.h"
#include "runtime/engine/resolved_options.h"

namespace millrace::experiments {

// What the programs tell people. No text ends in a newline.

/// Such as "2 stages".
std::string counted(std::int64_t count, std::string_view noun);
/// For a table: "4", or "4 x 2" with two replicas.
std::string stages_of(const Plan& plan);

std::string describe_devices(const Config& config, const Plan& plan);
/// A line, and another if the planner has advice.
std::string describe_schedule(const Options& options, const Plan& plan, BatchSize size);
/// The devices and the cut, with a line for each piece.
std::string describe_placement(const Config& config, const Plan& plan);
/// The schedule and the placement.
std::string describe_plan(const Config& config, const Options& options, const Plan& plan,
                          BatchSize size);

std::string describe_score(const Score& score);
std::string describe_metrics(const std::string& label, const Metrics& metrics);

/// The outcome of a single run.
std::string describe_summary(const Summary& summary);

/// Prints why stages did without the graphs that they were asked to use.
void report_graph_obstacles(const std::vector<StageStats>& stages);

/// A row for each run, under a line that names the model and the data.
std::string comparison_table(const Comparison& comparison);

}  // namespace millrace::experiments
