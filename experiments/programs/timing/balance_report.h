#pragma once

#include <string>

#include "experiments/programs/timing/balance_study.h"

namespace millrace::experiments {

// These are empty in a prediction.
std::optional<double> measured_step(const BalanceStudy::Entry& entry);
std::optional<double> measured_bytes(const BalanceStudy& study, int stage);

// No text for people ends in a newline.

/// What a prediction is of, and what it assumes.
std::string describe_cluster(const Config& config, const BalanceStudy& study);
/// A row for each stage, the step, and a row for each way to cut.
std::string balance_tables(const BalanceStudy& study);
/// The text of summary.json.
std::string to_json(const Config& config, const BalanceStudy& study);

}  // namespace millrace::experiments
