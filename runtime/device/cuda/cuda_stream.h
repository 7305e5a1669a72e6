#pragma once

#include <c10/cuda/CUDAStream.h>

#include "runtime/device/backend.h"

namespace millrace {

class CudaStream final : public Stream {
 public:
  CudaStream(c10::cuda::CUDAStream stream, std::shared_ptr<EventPool> events)
      : Stream(stream.device(), std::move(events)), stream_(stream) {}

  [[nodiscard]] cudaStream_t handle() const { return stream_.stream(); }

  void run(c10::function_ref<void()> work) override;
  void annotate(const char* name, c10::function_ref<void()> work) override;
  void wait(const EventPtr& event) override;
  void retain(const at::Tensor& tensor) override;
  void delay(double seconds) override;
  void forbid_waits(c10::function_ref<void()> work) override;
  std::unique_ptr<Graph> capture(c10::function_ref<void()> work,
                                 std::span<const at::Generator> generators) override;

 private:
  std::unique_ptr<Event> new_event(bool timed) override;
  void mark(Event& event) override;

  c10::cuda::CUDAStream stream_;
};

}  // namespace millrace
