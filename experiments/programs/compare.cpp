// millrace-compare: sequential training against each of several schedules.

#include <filesystem>

#include "experiments/cli/console.h"
#include "experiments/cli/process.h"
#include "experiments/programs/program.h"
#include "experiments/results/run_folder.h"
#include "experiments/results/terminal.h"
#include "experiments/training/comparison.h"
#include "experiments/training/experiment.h"

namespace millrace::experiments {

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
