#include "runtime/schedule/schedule.h"

#include <millrace/error.h>

#include <fmt/format.h>

#include <array>

#include "runtime/schedule/flush.h"

namespace millrace {

std::span<const Schedule* const> all_schedules() {
  static constexpr std::array kAll{&kSequential, &kOnline,      &kPartime,    &kPipeDream, &kGPipe,
                                   &kOneFOneB,   &kInterleaved, &kZeroBubble, &kZbv,       &kVHalf};
  return kAll;
}

const Schedule& find_schedule(std::string_view name) {
  std::string names;
  for (const Schedule* schedule : all_schedules()) {
    if (schedule->name == name) {
      return *schedule;
    }
    names += fmt::format("{}{}", names.empty() ? "" : ", ", schedule->name);
  }
  throw InvalidArgument(fmt::format("there is no schedule '{}'; choose one of {}", name, names));
}

Round rounds_of(const Schedule& schedule, const Topology& topology, int batches, int microbatches) {
  Round rounds(topology.stages);
  History history;
  while (history.batches() < batches) {
    history.add(topology, {Call::Kind::train, microbatches * topology.replicas}, microbatches);
    append(rounds, schedule.train(topology, history));
  }
  return rounds;
}

Round inference_round(const Topology& topology, int microbatches) {
  Round round(topology.stages);
  for (int chunk = 0; chunk < topology.chunks(); ++chunk) {
    for (int microbatch = 0; microbatch < microbatches; ++microbatch) {
      round[topology.stage_of(chunk)].push_back(
          forward_action(topology, {chunk, 0, microbatch}, Op::infer));
    }
  }
  return with_exchanges(topology, round);
}

}  // namespace millrace
