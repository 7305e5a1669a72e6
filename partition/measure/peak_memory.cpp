#include "partition/measure/peak_memory.h"

#include <c10/util/thread_name.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <set>
#include <thread>

#include "partition/measure/watched_allocator.h"

namespace millrace {
namespace {

double state_bytes(const PipelineSpec& spec, int stage) {
  double bytes = 0;
  for (int chunk = stage; chunk < spec.topology.chunks(); chunk += spec.topology.stages) {
    std::set<const void*> seen;
    for (const Layer& layer : spec.layers_of(chunk)) {
      for (const auto* tensors : {&layer.parameters, &layer.buffers}) {
        for (const auto& [name, tensor] : *tensors) {
          const bool is_new = seen.insert(tensor.unsafeGetTensorImpl()).second;
          bytes += is_new ? static_cast<double>(tensor.nbytes()) : 0;
        }
      }
    }
  }
  return bytes;
}

}  // namespace

std::vector<std::optional<double>> measure_peak_memory(TimedRun& timed_run, Backend& backend) {
  const PipelineSpec& spec = timed_run.engine().spec();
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
      backend.take_peak_bytes(device);
      held_before[device.index()] = backend.take_peak_bytes(device);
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
    for (int step = 0; step <= timed_run.warm_up() + spec.placement.max_in_flight; ++step) {
      timed_run.push();
      is_pushing = true;
    }
    is_pushing = false;
    timed_run.engine().drain();
  }

  std::vector<std::optional<double>> peaks(spec.placement.stages());
  for (int stage = 0; stage < spec.placement.stages(); ++stage) {
    if (devices[stage].is_cpu()) {
      peaks[stage] = state_bytes(spec, stage) + by_thread[name_of_stage(stage)].peak;
    } else if (std::ranges::count(devices, devices[stage]) == 1) {
      const std::int64_t more =
          backend.take_peak_bytes(devices[stage]) - held_before[devices[stage].index()];
      peaks[stage] = state_bytes(spec, stage) + static_cast<double>(more);
    }
  }
  return peaks;
}

}  // namespace millrace
