// millrace-train makes one training run. millrace-compare makes a sequential one, and one for each
// of several schedules.

#include <filesystem>

#include "experiments/cli/console.h"
#include "experiments/cli/process.h"
#include "experiments/programs/program.h"
#include "experiments/results/run_folder.h"
#include "experiments/results/terminal.h"
#include "experiments/training/comparison.h"
#include "experiments/training/experiment.h"
#include "experiments/training/planning.h"
#include "experiments/training/run.h"

namespace millrace::experiments {

bool run_train(const Config& config) {
  RunFolder out(config);
  require_room_for_training(config.out);
  const Experiment experiment(config);
  const TrainingJob job = plan_job(experiment, config, experiment.saved_plan(), config.out);

  defer_signals();
  const std::filesystem::path folder = out.claim();
  print_result(experiment.describe() + "\nresults   " + folder.string());
  const Summary summary = run_job(experiment, job, folder);
  print_result("\n" + describe_summary(summary));
  return summary.status == Status::completed;
}

bool run_compare(const Config& config) {
  RunFolder out(config, folders_of_comparison(config));
  Experiment experiment(config);
  ComparisonPlan planned = plan_comparison(experiment, config);

  defer_signals();
  const std::filesystem::path folder = out.claim();
  print_result(experiment.describe() + "\nresults   " + folder.string());
  const Comparison comparison =
      run_comparison(std::move(experiment), config, std::move(planned), folder);
  print_result("\n" + comparison_table(comparison));
  return comparison.status() == Status::completed;
}

}  // namespace millrace::experiments
