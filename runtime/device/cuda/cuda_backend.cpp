#include <ATen/Context.h>
#include <ATen/cuda/CUDAEvent.h>
#include <ATen/cuda/Sleep.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/env.h>
#include <fmt/format.h>
#include <nvtx3/nvToolsExt.h>

#include <cstdlib>
#include <filesystem>
#include <mutex>

#include "runtime/device/cuda/cuda_stream.h"
#include "runtime/device/cuda/nccl_communicator.h"
#include "runtime/device/cuda/nccl_process_group.h"

namespace millrace {
namespace {

struct CudaEvent final : Event {
  // A thread that waits for it sleeps, and leaves its core to the workers.
  CudaEvent(at::Device gpu, unsigned flags) : event(flags | cudaEventBlockingSync), device(gpu) {}

  // Without the guards, a thread that has selected no GPU would open a context on the first.
  [[nodiscard]] bool done() const override {
    const c10::cuda::CUDAGuard guard(device);
    return event.query();
  }
  void wait() const override {
    const c10::cuda::CUDAGuard guard(device);
    event.synchronize();
  }
  [[nodiscard]] double seconds_since(const Event& earlier) const override {
    return dynamic_cast<const CudaEvent&>(earlier).event.elapsed_time(event) / 1e3;
  }

  mutable at::cuda::CUDAEvent event;
  at::Device device;
};

std::string cuda_version(int code) { return fmt::format("{}.{}", code / 1000, code % 1000 / 10); }

bool user_hides_gpus() {
  const std::optional<std::string> visible = c10::utils::get_env("CUDA_VISIBLE_DEVICES");
  return visible && (visible->empty() || visible->starts_with('-'));
}

class CudaBackend final : public Backend {
 public:
  void describe(SystemInfo& info) const override {
    info.cuda = cuda_version(CUDART_VERSION);
    info.nccl = nccl_version();
    // Asked directly, since libtorch would print a warning and keep the reason to itself.
    const cudaError_t status = cudaGetDeviceCount(&info.gpus);
    if (status == cudaSuccess && info.gpus > 0) {
      return;
    }
    info.gpus = 0;
    int driver = 0;
    cudaDriverGetVersion(&driver);
    cudaGetLastError();
    if (status == cudaSuccess || status == cudaErrorNoDevice) {
      info.why_no_gpus = cudaGetErrorString(cudaErrorNoDevice);
      return;
    }
    if (status != cudaErrorInsufficientDriver) {
      info.why_no_gpus = cudaGetErrorString(status);
    } else if (driver > 0) {
      info.why_no_gpus = fmt::format("the NVIDIA driver is for CUDA {}, and libtorch needs {}",
                                     cuda_version(driver), info.cuda);
    } else {
      info.why_no_gpus = fmt::format(
          "no NVIDIA driver for CUDA {} is installed, or on the library path", info.cuda);
    }
    std::error_code ignored;
    info.gpus_unusable =
        (driver > 0 || std::filesystem::exists("/dev/nvidiactl", ignored)) && !user_hides_gpus();
  }

  [[nodiscard]] DeviceInfo inspect(at::Device device) const override {
    if (device.is_cpu()) {
      return Backend::inspect(device);
    }
    at::globalContext().lazyInitDevice(at::kCUDA);
    const c10::cuda::CUDAGuard guard(device);
    cudaDeviceProp properties{};
    C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, device.index()));
    std::size_t free = 0;
    std::size_t total = 0;
    C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
    const auto stats = c10::cuda::CUDACachingAllocator::getDeviceStats(device.index());
    const std::int64_t usable = static_cast<std::int64_t>(free) + stats.reserved_bytes[0].current -
                                stats.allocated_bytes[0].current;
    // A tenth is left for NCCL, and for the gaps between the allocator's blocks.
    return {properties.name, usable - usable / 10};
  }

  std::int64_t take_peak_bytes(at::Device gpu) override {
    at::globalContext().lazyInitDevice(at::kCUDA);
    const auto stats = c10::cuda::CUDACachingAllocator::getDeviceStats(gpu.index());
    c10::cuda::CUDACachingAllocator::resetPeakStats(gpu.index());
    return stats.allocated_bytes[0].peak;
  }

  std::unique_ptr<Stream> new_stream(at::Device device, Purpose purpose) override {
    if (device.is_cpu()) {
      return Backend::new_stream(device, purpose);
    }
    // A transfer is short and another stage waits for it, so it goes ahead of queued kernels.
    const bool high_priority = purpose == Purpose::transfer;
    return std::make_unique<CudaStream>(c10::cuda::getStreamFromPool(high_priority, device.index()),
                                        events());
  }

  std::unique_ptr<Stream> current_stream(at::Device device) override {
    if (device.is_cpu()) {
      return Backend::current_stream(device);
    }
    return std::make_unique<CudaStream>(c10::cuda::getCurrentCUDAStream(device.index()), events());
  }

  std::unique_ptr<ProcessGroup> join(const GroupOptions& group_options) override {
    c10::cuda::CUDACachingAllocator::emptyCache();
    std::unique_ptr<ProcessGroup> group = make_nccl_group(group_options);
    // The process groups must end before NCCL and the CUDA runtime do. Exit handlers run in
    // reverse, and NCCL registers its own at the first transfer.
    group->all_reduce(at::zeros({1}, at::kCUDA));
    static std::once_flag once;
    std::call_once(once, [] { std::atexit([] { system_backend().idle_groups().clear(); }); });
    return group;
  }

  at::Tensor pinned_like(const at::Tensor& tensor, at::MemoryFormat format) override {
    return at::empty_like(tensor, tensor.options().device(at::kCPU).pinned_memory(true), format);
  }

  [[nodiscard]] bool is_pinned(const at::Tensor& tensor) const override {
    return tensor.is_pinned();
  }

 private:
  std::unique_ptr<Communicator> new_communicator(const std::vector<int>& gpus) override {
    // NCCL allocates on its own, and cannot take what libtorch has cached for earlier streams.
    c10::cuda::CUDACachingAllocator::emptyCache();
    return make_nccl_communicator(gpus);
  }
};

}  // namespace

void CudaStream::run(c10::function_ref<void()> work) {
  const c10::cuda::CUDAStreamGuard guard(stream_);
  // The guard sets the device only if it differs, which leaves a new thread without a context.
  C10_CUDA_CHECK(cudaSetDevice(stream_.device_index()));
  work();
}

void CudaStream::annotate(const char* name, c10::function_ref<void()> work) {
  nvtxRangePushA(name);
  const auto pop = c10::make_scope_exit([] { nvtxRangePop(); });
  work();
}

std::unique_ptr<Event> CudaStream::new_event(bool timed) {
  auto event =
      std::make_unique<CudaEvent>(device(), timed ? cudaEventDefault : cudaEventDisableTiming);
  mark(*event);  // libtorch makes CUDA's event only now.
  return event;
}

void CudaStream::mark(Event& event) { dynamic_cast<CudaEvent&>(event).event.record(stream_); }

void CudaStream::wait(const EventPtr& event) {
  if (event) {
    dynamic_cast<const CudaEvent&>(*event).event.block(stream_);
  }
}

void CudaStream::retain(const at::Tensor& tensor) {
  // Pinned memory needs nothing: `copy_` tells its allocator.
  if (tensor.is_cuda()) {
    c10::cuda::CUDACachingAllocator::recordStream(tensor.storage().data_ptr(), stream_);
  }
}

void CudaStream::delay(double seconds) {
  constexpr double kFastestClock = 3e9;
  run([&] { at::cuda::sleep(static_cast<std::int64_t>(seconds * kFastestClock)); });
}

Backend& system_backend() {
  // Never destroyed: by then the CUDA runtime would be gone, which its events and communicators
  // need.
  static Backend& backend = *new CudaBackend;
  return backend;
}

}  // namespace millrace
