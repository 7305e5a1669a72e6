#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "runtime/schedule/history.h"

namespace millrace {

/// A schedule is a few pure functions. To add one, write them and list it in schedule.cpp.
struct Schedule {
  std::string_view name;
  /// Equals gradient accumulation. Its rounds leave nothing pending, and differ from batch to
  /// batch only in that number.
  bool exact = true;
  /// Whether it takes micro-batches, replicas, clipping, and weights that are tied across stages.
  bool accumulates = true;

  /// Whether it runs `Op::backward_input` and `Op::backward_weights` in place of `Op::backward`.
  bool splits_backward = false;
  /// Whether it needs `Topology::v_shaped`, and so two chunks a stage.
  bool v_shaped = false;
  /// The round that the history's latest call sets off.
  Round (*train)(const Topology&, const History&) = nullptr;
  /// What is left to do after it.
  Round (*drain)(const Topology&, const History&) = [](const Topology& topology, const History&) {
    return Round(topology.stages);
  };
  // `microbatches` are a replica's; under an asynchronous schedule, those of the first batch.
  /// The most micro-batches whose activations a stage holds at once, summed over its chunks.
  int (*activations)(const Topology&, int stage, int microbatches) = nullptr;
  /// The ticks from a micro-batch's target to its backward pass in a stage. That is also the most
  /// updates that can come between.
  int (*delay)(const Topology&, int stage, int microbatches) = [](const Topology&, int, int) {
    return 0;
  };

  /// The delay in batches of that many micro-batches, rounded up.
  [[nodiscard]] int updates_of_delay(const Topology& topology, int stage, int microbatches) const {
    return (delay(topology, stage, microbatches) + microbatches - 1) / microbatches;
  }
};

extern const Schedule kSequential;
extern const Schedule kOnline;
extern const Schedule kPipeDream;
extern const Schedule kPartime;
extern const Schedule kGPipe;
extern const Schedule kOneFOneB;
extern const Schedule kInterleaved;
extern const Schedule kZeroBubble;
extern const Schedule kZbv;
extern const Schedule kVHalf;

std::span<const Schedule* const> all_schedules();
/// Throws InvalidArgument, listing the names.
const Schedule& find_schedule(std::string_view name);

/// `OnlineRule::delay_per_stage` as given or chosen, for a replica's micro-batches.
int online_delay_per_stage(const Topology& topology, int microbatches);

/// One replica's rounds for a stream of equal batches, joined and without the drain.
Round rounds_of(const Schedule& schedule, const Topology& topology, int batches, int microbatches);

/// One batch through the pipeline, forward only. It fits between any two rounds of any schedule.
Round inference_round(const Topology& topology, int microbatches);

}  // namespace millrace
