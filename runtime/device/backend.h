#pragma once

#include <millrace/system.h>

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "runtime/ranks/circle.h"

// All that the runtime knows of devices. The base classes are the CPU, where work is done when it
// is issued. A back end adds GPUs, and never decides what waits for what: that is left to the
// shared code, which the tests audit.

namespace millrace {

/// A point in a stream's work.
class Event {
 public:
  virtual ~Event() = default;

  [[nodiscard]] virtual bool done() const = 0;
  /// Blocks the calling thread.
  virtual void wait() const = 0;
  /// Both come from `record_timed` on one device, and are done.
  [[nodiscard]] virtual double seconds_since(const Event& earlier) const = 0;
};

/// Null stands for an event that is already done.
using EventPtr = std::shared_ptr<const Event>;

/// Captured work, which reads and writes the very memory that it was captured with.
class Graph {
 public:
  virtual ~Graph() = default;

  /// Issues it on the calling thread's stream.
  virtual void replay() = 0;
};

/// Work on one device, done in the order in which it was issued.
class Stream {
 public:
  explicit Stream(at::Device device) : device_(device) {}
  virtual ~Stream() = default;

  [[nodiscard]] at::Device device() const { return device_; }

  /// Calls `work`, whose tensor operations and allocations go to this stream.
  virtual void run(c10::function_ref<void()> work) { work(); }
  /// Calls `work` under a name that the device's own profiler shows.
  virtual void annotate(const char* /*name*/, c10::function_ref<void()> work) { work(); }
  virtual EventPtr record() { return nullptr; }
  /// An event that also takes the time, which makes it dearer to wait for.
  virtual EventPtr record_timed() { return nullptr; }
  /// Holds later work on this stream back until the event is done.
  virtual void wait(const EventPtr& event) {
    if (event) {
      event->wait();
    }
  }
  /// Keeps the memory of another stream's tensor from being reused while this one works on it.
  virtual void retain(const at::Tensor& /*tensor*/) {}

  // For these two, inside `run`, no other thread of the process may be using a GPU.
  /// Calls `work`, but throws if that makes the host wait for the device, which no graph can hold.
  virtual void forbid_waits(c10::function_ref<void()> work) { work(); }
  /// Calls `work`, whose tensor operations are recorded and not done. What it allocates stays the
  /// graph's. Throws if that is not possible.
  virtual std::unique_ptr<Graph> capture(c10::function_ref<void()> work);

  /// Blocks the calling thread until the work so far is done.
  void synchronize() {
    if (const EventPtr event = record()) {
      event->wait();
    }
  }

 private:
  at::Device device_;
};

/// One direction of an NCCL connection. Only one thread may use the wires of a process.
class Wire {
 public:
  virtual ~Wire() = default;

  /// Issues the sends and the receives as one group. Each pair is dense, with equal strides.
  virtual void transmit(std::span<const at::Tensor> from, Stream& sender,
                        std::span<const at::Tensor> to, Stream& receiver) = 0;
  /// Throws if a transfer has failed since.
  virtual void check() = 0;
  /// Gives up unfinished transfers, so that their streams can go on.
  virtual void abort() noexcept = 0;
};

struct DeviceInfo {
  /// Equal for devices that are equally fast.
  std::string name{};
  /// The bytes that this process could use for tensors.
  std::int64_t memory = 0;
};

class Backend {
 public:
  enum class Purpose : std::uint8_t { compute, transfer };

  virtual ~Backend() = default;

  /// Fills in the fields about CUDA and GPUs.
  virtual void describe(SystemInfo& info) const;
  [[nodiscard]] virtual DeviceInfo inspect(at::Device device) const;
  /// The most bytes that tensors have held on a GPU since the last call. Resets libtorch's record.
  virtual std::int64_t take_peak_bytes(at::Device /*gpu*/) { return 0; }

  virtual std::unique_ptr<Stream> new_stream(at::Device device, Purpose purpose);
  /// The stream that the calling thread's own work goes to.
  virtual std::unique_ptr<Stream> current_stream(at::Device device);
  virtual std::unique_ptr<Wire> connect(at::Device from, at::Device to);
  /// Connects a GPU each of several processes.
  virtual std::unique_ptr<Circle> join(const Meeting& meeting);
  /// Uninitialised host memory that a GPU can copy to and from without blocking.
  virtual at::Tensor pinned_like(const at::Tensor& tensor, at::MemoryFormat format);

  // These two let a back end simulate GPUs in host memory.
  [[nodiscard]] virtual at::Device memory_of(at::Device device) const { return device; }
  [[nodiscard]] virtual at::Device device_of(const at::Tensor& tensor) const {
    return tensor.device();
  }
};

/// The back end that the build chose.
Backend& system_backend();

}  // namespace millrace
