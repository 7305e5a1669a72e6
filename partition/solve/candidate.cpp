#include "partition/solve/candidate.h"

#include <algorithm>
#include <set>

namespace millrace {
namespace {

PeakCounts peaks_of(const Program& program, int chunk, bool recompute) {
  PeakCounts now;
  PeakCounts most;
  std::set<Work> untaped;
  double forwards = 0;
  for (std::size_t position = 0; position < program.size(); ++position) {
    const Action& action = program[position];
    const Op op = action.op;
    if (action.work.chunk != chunk || op == Op::exchange) {
      continue;
    }
    if (op == Op::forward) {
      ++forwards;
      ++now.under_way;
      if (recompute && !is_followed_by_its_backward(program, position)) {
        untaped.insert(action.work);
        ++now.inputs;
        ++most.reruns;
      } else {
        ++now.tapes;
      }
    }
    const bool reruns =
        (op == Op::backward || op == Op::backward_input) && untaped.erase(action.work) > 0;
    now.tapes += reruns ? 1 : 0;
    now.halves += op == Op::backward_input ? 1 : 0;
    for (int PeakCounts::* count :
         {&PeakCounts::under_way, &PeakCounts::tapes, &PeakCounts::inputs, &PeakCounts::halves}) {
      most.*count = std::max(most.*count, now.*count);
    }
    now.inputs -= reruns ? 1 : 0;
    now.halves -= op == Op::backward_weights ? 1 : 0;
    if (op == Op::backward || op == Op::backward_weights) {
      --now.under_way;
      --now.tapes;
    }
  }
  most.reruns /= forwards;
  return most;
}

}  // namespace

double Candidate::crowding(int stage) const {
  const auto sharers = std::ranges::count(devices, devices[stage].device, &StageDevice::device);
  return std::max(1.0, static_cast<double>(sharers) / devices[stage].lanes);
}

bool Candidate::is_crowded() const {
  for (int stage = 0; stage < topology.stages; ++stage) {
    if (crowding(stage) > 1) {
      return true;
    }
  }
  return false;
}

std::vector<bool> joined_layers(const Profile& profile, const Candidate& candidate) {
  std::vector<bool> joined(profile.layers.size());
  const auto join = [&](const Sharing& sharing) {
    std::fill(joined.begin() + sharing.first + 1, joined.begin() + sharing.last + 1, true);
  };
  std::ranges::for_each(profile.shared_buffers, join);
  if (profile.trains && !candidate.schedule->accumulates) {
    std::ranges::for_each(profile.tied_weights, join);
  }
  return joined;
}

SampleRun::SampleRun(const Candidate& candidate, const Topology& topology) {
  const Schedule& schedule = *candidate.schedule;
  const int microbatches = candidate.microbatches_each();
  const int ticks = std::max(schedule.delay(topology, 0, microbatches), topology.stages);
  const int depth = schedule.exact ? 1 : (ticks + microbatches - 1) / microbatches + 1;
  first_steady = depth + 1;
  batches = first_steady + depth + 1;
  round = rounds_of(schedule, topology, batches, microbatches);
  for (int chunk = 0; chunk < topology.chunks(); ++chunk) {
    peaks.push_back(peaks_of(round[topology.stage_of(chunk)], chunk, candidate.recompute));
  }
}

}  // namespace millrace
