#include <millrace/planner.h>

#include <algorithm>
#include <map>

#include "partition/measure/step_timer.h"
#include "partition/measure/timed_run.h"
#include "runtime/util/numbers.h"

namespace millrace {

double CutTimings::step_seconds() const {
  std::vector<double> seconds;
  std::ranges::transform(turns, std::back_inserter(seconds), &Timing::step_seconds);
  return median(seconds);
}

double CutTimings::stage_seconds(int stage, const Plan& plan) const {
  std::vector<double> seconds;
  for (const Timing& turn : turns) {
    double& busy = seconds.emplace_back();
    for (int chunk = 0; chunk < std::ssize(turn.chunks); ++chunk) {
      busy += plan.stage_of(chunk) == stage ? turn.chunks[chunk].total() : 0;
    }
  }
  return median(seconds);
}

double CutTimings::ratio_to(const CutTimings& other) const {
  std::vector<double> ratios;
  ratios.reserve(turns.size());
  for (std::size_t turn = 0; turn < turns.size(); ++turn) {
    ratios.push_back(turns[turn].step_seconds / other.turns.at(turn).step_seconds);
  }
  return median(ratios);
}

std::vector<CutTimings> benchmark_cuts(const Model& model, const Batch& sample, const Plan& plan,
                                       const Options& options,
                                       const std::vector<std::vector<int>>& cuts,
                                       const BenchmarkOptions& benchmark) {
  if (benchmark.turns < 1 || benchmark.fewest_steps < 1) {
    throw InvalidArgument("a benchmark needs at least one turn, and one step in each");
  }
  const double expected = plan.step_seconds > 0 ? benchmark.seconds_a_turn / plan.step_seconds : 0;
  const int steps = std::max(static_cast<int>(std::min(expected, 1e6)), benchmark.fewest_steps);

  std::map<std::vector<int>, CutTimings> by_cut;
  plan_on_all_ranks(model, sample, options, [&](const PlannerContext& context) {
    for (int turn = 0; turn < benchmark.turns; ++turn) {
      for (const std::vector<int>& cut : cuts) {
        CutTimings& timings = by_cut[cut];
        if (std::ssize(timings.turns) > turn) {
          continue;
        }
        Plan with_cut{plan};
        with_cut.balance = timings.balance = cut;
        TimedRun run(context, with_cut, options);
        timings.turns.push_back(run.time(steps));
        timings.trace = benchmark.keeps_trace ? run.trace() : "";
      }
    }
    return plan;
  });

  std::vector<CutTimings> result;
  result.reserve(cuts.size());
  for (const std::vector<int>& cut : cuts) {
    result.push_back(by_cut[cut]);
  }
  return result;
}

std::vector<std::optional<double>> measure_peak_memory(const Model& model, const Batch& sample,
                                                       const Plan& plan, const Options& options) {
  std::vector<std::optional<double>> peaks;
  plan_on_all_ranks(model, sample, options, [&](const PlannerContext& context) {
    peaks = TimedRun(context, plan, options).peak_memory();
    return plan;
  });
  return peaks;
}

StepTimes time_steps(Pipeline& pipeline, std::span<const Batch> batches, double seconds) {
  constexpr int kFewestSteps = 4;
  if (batches.empty()) {
    throw InvalidArgument("there are no batches to time the pipeline on");
  }
  // Until every stage has its weight versions and its optimizer's state, and its caches are warm.
  const int warm_up = 2 * pipeline.plan().stages() + 2;
  return time_steady_state(pipeline, batches, warm_up, kFewestSteps, seconds);
}

}  // namespace millrace
