#include "partition/benchmark_cuts.h"

#include <algorithm>
#include <map>

#include "partition/measure/timed_run.h"

namespace millrace {

double CutTimings::step_seconds() const {
  std::vector<double> seconds;
  std::ranges::transform(turns, std::back_inserter(seconds), &Timing::step_seconds);
  return median(seconds);
}

double CutTimings::stage_seconds(int stage, int stages) const {
  std::vector<double> seconds;
  for (const Timing& turn : turns) {
    double& busy = seconds.emplace_back();
    for (int chunk = stage; chunk < std::ssize(turn.chunks); chunk += stages) {
      busy += turn.chunks[chunk].total();
    }
  }
  return median(seconds);
}

std::vector<double> CutTimings::ratios_to(const CutTimings& other) const {
  std::vector<double> ratios;
  ratios.reserve(turns.size());
  for (std::size_t turn = 0; turn < turns.size(); ++turn) {
    ratios.push_back(turns[turn].step_seconds / other.turns[turn].step_seconds);
  }
  return ratios;
}

std::vector<CutTimings> benchmark_cuts(const PlannerContext& context, const Planning& planning,
                                       const std::vector<std::vector<int>>& cuts,
                                       const BenchmarkOptions& rules) {
  // A turn has to fit in one trace.
  const Topology& topology = planning.candidate.topology;
  const double most_steps = 50'000.0 / topology.chunks() / planning.candidate.microbatches;
  const int steps = std::max(
      static_cast<int>(std::min(rules.seconds_a_turn / planning.plan.step_seconds, most_steps)),
      rules.fewest_steps);

  std::map<std::vector<int>, CutTimings> timings;
  for (int turn = 0; turn < rules.turns; ++turn) {
    for (const std::vector<int>& cut : cuts) {
      CutTimings& timing = timings[cut];
      if (std::ssize(timing.turns) > turn) {
        continue;
      }
      Plan plan = planning.plan;
      plan.balance = timing.balance = cut;
      TimedRun timed_run(context.layers, context.sample, plan, planning.options, context.backend);
      timing.turns.push_back(timed_run.time(steps));
      if (rules.keeps_trace) {
        timing.trace = timed_run.engine().trace().to_json();
      }
    }
  }
  std::vector<CutTimings> result;
  result.reserve(cuts.size());
  for (const std::vector<int>& cut : cuts) {
    result.push_back(timings.at(cut));
  }
  return result;
}

}  // namespace millrace
