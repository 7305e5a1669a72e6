#include "partition/measure/timed_run.h"

#include <algorithm>

#include "partition/measure/context.h"
#include "runtime/engine/microbatch.h"

namespace millrace {
namespace {

/// Last of all, since the other ranks then count on the pipeline.
Options announced(const Plan& plan, const Options& options) {
  call_to_timed_run(plan, options);
  return options;
}

int microbatches_each(const PipelineSpec& spec, const Batch& sample) {
  const Placement& placement = spec.placement;
  const int all =
      microbatches_for(spec.options, placement.stages(), placement.replicas, size_to_split(sample));
  return (static_cast<int>(split(sample, all).size()) + placement.replicas - 1) /
         placement.replicas;
}

double ChunkSeconds::* part_of(Op op) {
  switch (op) {
    case Op::forward:
    case Op::infer:
      return &ChunkSeconds::forward;
    case Op::backward:
    case Op::backward_input:
    case Op::backward_weights:
      return &ChunkSeconds::backward;
    case Op::reduce:
      return &ChunkSeconds::reduce;
    default:
      return &ChunkSeconds::update;
  }
}

}  // namespace

Options for_timed_run(Options options) {
  options.optimizer = for_timing(options.optimizer);
  options.balance.clear();
  options.lr_schedule = {};
  options.parameter_options = {};
  options.keep_results = false;
  options.trace = true;
  options.trace_limit = Options().trace_limit;
  return options;
}

int warm_up_steps(const Schedule& schedule, const Topology& topology, int microbatches_each) {
  const int ticks = std::max(schedule.delay(topology, 0, microbatches_each), topology.stages);
  // A stage makes its optimizer's state in its first update.
  return 2 + (schedule.exact ? 0 : (ticks + microbatches_each - 1) / microbatches_each);
}

TimedRun::TimedRun(const std::vector<Layer>& layers, const Batch& sample, const Plan& plan,
                   const Options& options, Backend& backend)
    : sample_(sample),
      state_(layers, at::kCPU, plan.channels_last),
      engine_(layers, plan, announced(plan, for_timed_run(options)), backend),
      microbatches_(microbatches_each(engine_.spec(), sample)),
      warm_up_(warm_up_steps(*engine_.spec().placement.schedule, engine_.spec().topology,
                             microbatches_)) {}

Timing TimedRun::time(int steps) {
  for (int step = 0; step < warm_up_ + steps; ++step) {
    push();
  }
  engine_.drain();

  const Topology& topology = engine_.spec().topology;
  Timing timing{.chunks = std::vector<ChunkSeconds>(topology.chunks())};
  std::vector<double> finished(warm_up_ + steps);
  for (const TraceEntry& entry : engine_.trace().entries()) {
    if (entry.op == Op::exchange || entry.replica > 0) {
      continue;
    }
    const auto [chunk, batch, microbatch] = entry.work;
    if (topology.is_last(chunk)) {
      finished[batch] = std::max(finished[batch], entry.end);
    }
    // A delayed pass of the last batches runs in the drain, with the machine to itself.
    const bool is_pass =
        part_of(entry.op) == &ChunkSeconds::forward || part_of(entry.op) == &ChunkSeconds::backward;
    const int delay = part_of(entry.op) == &ChunkSeconds::forward
                          ? 0
                          : engine_.spec().placement.schedule->delay(
                                topology, topology.stage_of(chunk), microbatches_);
    const int lag = ((is_pass ? microbatch : microbatches_ - 1) + delay) / microbatches_;
    if (batch + lag >= warm_up_ && batch + lag < warm_up_ + steps) {
      timing.chunks[chunk].*part_of(entry.op) += (entry.end - entry.start) / steps;
    }
  }
  timing.step_seconds = (finished.back() - finished[warm_up_ - 1]) / steps;
  return timing;
}

}  // namespace millrace
