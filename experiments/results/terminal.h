#pragma once

#include <millrace/pipeline.h>

#include <string>

#include "experiments/cli/config.h"
#include "experiments/results/metrics.h"
#include "experiments/results/summary.h"

namespace millrace::experiments {

// The results as text for the terminal. No text ends in a newline.

/// For a table: "4", or "4 x 2" with two replicas.
std::string stages_of(const Plan& plan);

std::string describe_score(const Score& score);
std::string describe_metrics(const std::string& label, const Metrics& metrics);

/// The outcome of a single run.
std::string describe_summary(const Summary& summary);

/// Prints why stages ran without CUDA graphs although `--cuda-graphs` was given.
void report_graph_obstacles(const std::vector<StageStats>& stages);

/// A row for each run, under a line that names the model and the data.
std::string comparison_table(const Comparison& comparison);

}  // namespace millrace::experiments
