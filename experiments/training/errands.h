#pragma once

#include <millrace/pipeline.h>

#include <c10/util/FunctionRef.h>

#include "experiments/cli/config.h"
#include "experiments/training/network.h"
#include "partition/profile_cluster.h"

// Only rank 0 runs a program: it reads the data and writes the files. Before each collective call
// of the library it tells the other ranks what to call, and with which model and options.

namespace millrace::experiments {

// For rank 0, or the only process.
Plan balance_on_all_ranks(const Network& model, const Batch& sample, const Options& options);
/// As `plan_across_ranks`.
void plan_on_all_ranks(const Network& model, const PlannerContext& context, const Options& options,
                       c10::function_ref<Plan()> decide);
Pipeline pipeline_on_all_ranks(const Network& model, const Plan& plan, const Options& options);

/// How rank 0's program has ended.
struct Ending {
  int status = 0;
  /// If an exception has ended it.
  std::string error{};
};

/// For rank 0's last moment.
void dismiss_other_ranks(const Config& config, const Ending& ending);
/// For the other ranks: makes those calls until they are dismissed. Throws RankLost.
Ending run_errands(const Config& config);

}  // namespace millrace::experiments
