#pragma once

#include <millrace/pipeline.h>

#include <string>

#include "experiments/cli/config.h"
#include "experiments/training/batch_loader.h"
#include "experiments/training/network.h"

namespace millrace::experiments {

// Only rank 0 runs a program: it makes the decisions and manages the files. Before each collective
// call of the library, it tells the other ranks what to call, and with which model and options.

// For rank 0, or the only process.

/// Has the other ranks join the next call of `balance`, or of a function in millrace/planner.h.
void announce_planning(const Config& config, const Network& model, const Options& options);

Plan balance_on_all_ranks(const Config& config, const Network& model, const Batch& sample,
                          const Options& options);
Pipeline pipeline_on_all_ranks(const Config& config, const Network& model, const Plan& plan,
                               const Options& options);

/// Asks the other ranks to load their own rows in the next pipeline. False, with a notice, if one
/// of them does not find the same data.
bool share_loading(const Config& config, const DataSpec& data);

/// Rank 0's last message.
struct Exit {
  int status = 0;
  /// The message of the exception that has ended the program, if one has.
  std::string error{};

  friend auto fields_of(Exit& self) { return std::tie(self.status, self.error); }
};

/// For the other ranks: makes the announced calls until rank 0 exits. Throws RankLost.
Exit serve_rank_0(const Config& config);

}  // namespace millrace::experiments
