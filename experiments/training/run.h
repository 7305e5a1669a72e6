#pragma once

#include <filesystem>

#include "experiments/results/summary.h"
#include "experiments/training/experiment.h"
#include "experiments/training/planning.h"

namespace millrace::experiments {

/// The summary of `job` before its first step.
Summary blank_summary(const Experiment& experiment, const TrainingJob& job);

/// Trains a fresh model, or goes on from its checkpoint, and writes the run's files into `folder`.
/// However the training ends, the summary says how; it throws only if that cannot be written.
Summary run_job(const Experiment& experiment, const TrainingJob& job,
                const std::filesystem::path& folder);

}  // namespace millrace::experiments
