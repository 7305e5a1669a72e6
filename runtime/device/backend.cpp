#include "runtime/device/backend.h"

#include <stdexcept>

#include "runtime/device/cpu_quota.h"

namespace millrace {

std::unique_ptr<Graph> Stream::capture(c10::function_ref<void()> /*work*/) {
  throw std::logic_error("only GPUs have graphs");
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

std::unique_ptr<Wire> Backend::connect(at::Device /*from*/, at::Device /*to*/) {
  throw std::logic_error("only GPUs are connected by wires");
}

std::unique_ptr<Circle> Backend::join(const Meeting& /*meeting*/) {
  throw std::logic_error("only GPUs are connected by NCCL");
}

at::Tensor Backend::pinned_like(const at::Tensor& /*tensor*/, at::MemoryFormat /*format*/) {
  throw std::logic_error("only GPUs need pinned memory");
}

}  // namespace millrace
