#include "runtime/device/backend.h"

#include <algorithm>
#include <stdexcept>

#include "runtime/device/cpu.h"

namespace millrace {

std::unique_ptr<Graph> Stream::capture(c10::function_ref<void()> /*work*/,
                                       std::span<const at::Generator> /*generators*/) {
  throw std::logic_error("only GPUs have graphs");
}

EventPtr Stream::record_pooled(bool timed) {
  if (!events_) {
    return nullptr;
  }
  const std::pair<int, bool> kind(device_.index(), timed);
  std::unique_ptr<Event> event = events_->take(kind);
  if (!event) {
    // With spares, since jitter would otherwise raise the number in use long into a run.
    constexpr int kSpares = 127;
    for (int spare = 0; spare < kSpares; ++spare) {
      events_->put(kind, new_event(timed));
    }
    event = new_event(timed);
  }
  mark(*event);
  return {event.release(),
          [pool = events_, kind](Event* used) { pool->put(kind, std::unique_ptr<Event>(used)); }};
}

std::mutex& capture_mutex() {
  static std::mutex mutex;
  return mutex;
}

void Backend::describe(SystemInfo& info) const {
  info.why_no_gpus = "this build of millrace has no CUDA";
}

DeviceInfo Backend::inspect(at::Device /*device*/) const { return {"cpu", usable_host_memory()}; }

std::unique_ptr<Stream> Backend::new_stream(at::Device device, Purpose /*purpose*/) {
  return std::make_unique<Stream>(device);
}

std::unique_ptr<Stream> Backend::current_stream(at::Device device) {
  return std::make_unique<Stream>(device);
}

std::shared_ptr<Communicator> Backend::connect(const std::vector<at::Device>& gpus) {
  std::vector<int> numbers;
  std::ranges::transform(gpus, std::back_inserter(numbers), &at::Device::index);
  std::unique_ptr<Communicator> communicator = communicators_->take(numbers);
  return {(communicator ? std::move(communicator) : new_communicator(numbers)).release(),
          [pool = communicators_, numbers](Communicator* used) {
            if (std::unique_ptr<Communicator> own(used); !own->is_aborted()) {
              pool->put(numbers, std::move(own));
            }
          }};
}

std::unique_ptr<Communicator> Backend::new_communicator(const std::vector<int>& /*gpus*/) {
  throw std::logic_error("only GPUs have communicators");
}

std::unique_ptr<ProcessGroup> Backend::join(const GroupOptions& /*group_options*/) {
  throw std::logic_error("only GPUs are connected by NCCL");
}

at::Tensor Backend::pinned_like(const at::Tensor& /*tensor*/, at::MemoryFormat /*format*/) {
  throw std::logic_error("only GPUs need pinned memory");
}

}  // namespace millrace
