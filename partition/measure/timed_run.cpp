#include "partition/measure/timed_run.h"

#include <c10/util/thread_name.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <set>
#include <thread>

#include "partition/measure/step_timer.h"
#include "partition/measure/watched_allocator.h"
#include "runtime/engine/microbatch.h"

namespace millrace {
namespace {

/// Call it just before the engine is made, since the other ranks then count on that.
Options announced(const PlannerContext& context, const Plan& plan, const Options& options) {
  announce_timed_run(context, plan, options);
  return options;
}

int microbatches_each(const PipelineSpec& spec, const Batch& sample) {
  const auto all = split_batch(sample, spec.microbatches_for(size_to_split(sample))).size();
  return (static_cast<int>(all) + spec.topology.replicas - 1) / spec.topology.replicas;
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

double state_bytes(const PipelineSpec& spec, int stage) {
  double bytes = 0;
  for (const int chunk : spec.topology.chunks_of(stage)) {
    std::set<const void*> seen;
    for_each_tensor(spec.layers_of(chunk), [&](const NamedTensor& named) {
      const bool is_new = seen.insert(named.tensor.unsafeGetTensorImpl()).second;
      bytes += is_new ? static_cast<double>(named.tensor.nbytes()) : 0;
    });
  }
  return bytes;
}

}  // namespace

Options for_timed_run(Options options) {
  options.optimizer = for_timing(options.optimizer);
  options.balance.clear();
  options.lr_schedule = {};
  options.parameter_options = {};
  options.keep_results = true;
  options.keep_outputs = false;
  options.trace = true;
  options.trace_limit = Options().trace_limit;
  return options;
}

int warm_up_steps(const Schedule& schedule, const Topology& topology, int microbatches_each) {
  const int ticks = std::max(schedule.delay(topology, 0, microbatches_each), topology.stages);
  // A stage makes its optimizer's state in its first update.
  return 2 + (schedule.exact ? 0 : (ticks + microbatches_each - 1) / microbatches_each);
}

TimedRun::TimedRun(const PlannerContext& context, const Plan& plan, const Options& options)
    : sample_(context.sample),
      backend_(context.backend),
      state_(context.layers, at::kCPU, plan.channels_last),
      engine_(context.layers, plan, announced(context, plan, for_timed_run(options)),
              context.cluster()),
      microbatches_(microbatches_each(engine_.spec(), sample_)),
      warm_up_(warm_up_steps(*engine_.spec().schedule, engine_.spec().topology, microbatches_)) {}

Timing TimedRun::time(int steps) {
  constexpr int kMostPasses = 50'000;
  const Topology& topology = engine_.spec().topology;
  steps = std::clamp(kMostPasses / topology.chunks() / topology.replicas / microbatches_, 1, steps);
  const StepTimes times = time_steady_state(engine_, {&sample_, 1}, warm_up_, steps, 0);

  Timing timing{times.step_seconds, std::vector<ChunkSeconds>(topology.chunks())};
  for (const TraceEntry& entry : engine_.trace().entries()) {
    if (entry.op == Op::exchange || entry.replica > 0) {
      continue;
    }
    const auto [chunk, batch, microbatch] = entry.work;
    // A delayed pass of the last batches runs in the drain, with the machine to itself.
    const bool is_pass =
        part_of(entry.op) == &ChunkSeconds::forward || part_of(entry.op) == &ChunkSeconds::backward;
    const int delay =
        part_of(entry.op) == &ChunkSeconds::forward
            ? 0
            : engine_.spec().schedule->delay(topology, topology.stage_of(chunk), microbatches_);
    const int lag = ((is_pass ? microbatch : microbatches_ - 1) + delay) / microbatches_;
    if (batch + lag >= warm_up_ && batch + lag < warm_up_ + steps) {
      timing.chunks[chunk].*part_of(entry.op) += (entry.end - entry.start) / steps;
    }
  }
  return timing;
}

std::vector<std::optional<double>> TimedRun::peak_memory() {
  const PipelineSpec& spec = engine_.spec();
  const std::vector<at::Device>& devices = spec.placement.devices;
  if (spec.placement.processes() > 1) {
    return std::vector<std::optional<double>>(spec.placement.stages());
  }
  struct Account {
    double held = 0;
    double peak = 0;
  };
  std::map<std::string, Account> by_thread;
  std::map<const void*, std::pair<Account*, double>> blocks;
  // Outside the pushes, the caller's thread allocates only to rearrange weights.
  std::atomic<bool> is_pushing = false;
  const std::thread::id caller = std::this_thread::get_id();

  // Such as the workspaces that cuBLAS keeps for earlier streams.
  std::map<int, std::int64_t> held_before;
  for (const at::Device device : devices) {
    if (!device.is_cpu()) {
      backend_.take_peak_bytes(device);
      held_before[device.index()] = backend_.take_peak_bytes(device);
    }
  }
  {
    const WatchedAllocator watching(
        [&](const void* memory, std::size_t bytes) {
          const bool by_caller = std::this_thread::get_id() == caller;
          if (!by_caller || is_pushing) {
            Account& account = by_thread[by_caller ? name_of_stage(0) : c10::getThreadName()];
            blocks[memory] = {&account, bytes};
            account.peak = std::max(account.peak, account.held += static_cast<double>(bytes));
          }
        },
        [&](const void* memory) {
          if (const auto block = blocks.extract(memory)) {
            block.mapped().first->held -= block.mapped().second;
          }
        });
    for (int step = 0; step <= warm_up_ + spec.max_in_flight; ++step) {
      engine_.push(sample_.input, sample_.target);
      while (engine_.pop({})) {
      }
      is_pushing = true;
    }
    is_pushing = false;
    engine_.drain();
  }

  std::vector<std::optional<double>> peaks(spec.placement.stages());
  for (int stage = 0; stage < spec.placement.stages(); ++stage) {
    if (devices[stage].is_cpu()) {
      peaks[stage] = state_bytes(spec, stage) + by_thread[name_of_stage(stage)].peak;
    } else if (std::ranges::count(devices, devices[stage]) == 1) {
      const std::int64_t more =
          backend_.take_peak_bytes(devices[stage]) - held_before[devices[stage].index()];
      peaks[stage] = state_bytes(spec, stage) + static_cast<double>(more);
    }
  }
  return peaks;
}

}  // namespace millrace
