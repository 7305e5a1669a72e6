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

double state_bytes(const Blueprint& blueprint, int stage) {
  double bytes = 0;
  for (int chunk = stage; chunk < blueprint.topology.chunks(); chunk += blueprint.topology.stages) {
    std::set<const void*> seen;
    for (const Layer& layer : blueprint.layers_of(chunk)) {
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

std::vector<std::optional<double>> measure_peak_memory(Rehearsal& rehearsal, Backend& backend) {
  const Blueprint& blueprint = rehearsal.engine().blueprint();
  const std::vector<at::Device>& devices = blueprint.setup.devices;
  if (blueprint.setup.processes() > 1) {
    return std::vector<std::optional<double>>(blueprint.setup.stages());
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
    for (int step = 0; step <= rehearsal.warm_up() + blueprint.setup.max_in_flight; ++step) {
      rehearsal.push();
      is_pushing = true;
    }
    is_pushing = false;
    rehearsal.engine().drain();
  }

  std::vector<std::optional<double>> peaks(blueprint.setup.stages());
  for (int stage = 0; stage < blueprint.setup.stages(); ++stage) {
    if (devices[stage].is_cpu()) {
      peaks[stage] = state_bytes(blueprint, stage) + by_thread[name_of_stage(stage)].peak;
    } else if (std::ranges::count(devices, devices[stage]) == 1) {
      const std::int64_t more =
          backend.take_peak_bytes(devices[stage]) - held_before[devices[stage].index()];
      peaks[stage] = state_bytes(blueprint, stage) + static_cast<double>(more);
    }
  }
  return peaks;
}

}  // namespace millrace
