#pragma once

#include <millrace/error.h>
#include <millrace/system.h>

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "runtime/device/process_group.h"
#include "runtime/util/pool.h"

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
/// By GPU, and by whether they take the time.
using EventPool = Pool<std::pair<int, bool>, Event>;

/// Captured work, which reads and writes the very memory that it was captured with.
class Graph {
 public:
  virtual ~Graph() = default;

  /// Issues it on the calling thread's stream.
  virtual void replay() = 0;
};

/// A failed capture that could not even be ended. libtorch's allocators are then unusable.
struct FatalCaptureError : Error {
  using Error::Error;
};

/// Work on one device, done in the order in which it was issued.
class Stream {
 public:
  /// The host has no events, and so no pool of them.
  explicit Stream(at::Device device, std::shared_ptr<EventPool> events = nullptr)
      : device_(device), events_(std::move(events)) {}
  virtual ~Stream() = default;

  [[nodiscard]] at::Device device() const { return device_; }

  /// Calls `work`, whose tensor operations and allocations go to this stream.
  virtual void run(c10::function_ref<void()> work) { work(); }
  /// Calls `work` under a name that the device's own profiler shows.
  virtual void annotate(const char* /*name*/, c10::function_ref<void()> work) { work(); }
  EventPtr record() { return record_pooled(/*timed=*/false); }
  /// An event that also takes the time, which makes it dearer to wait for.
  EventPtr record_timed() { return record_pooled(/*timed=*/true); }
  /// Holds later work on this stream back until the event is done.
  virtual void wait(const EventPtr& event) {
    if (event) {
      event->wait();
    }
  }
  /// Keeps the memory of another stream's tensor from being reused while this one works on it.
  virtual void retain(const at::Tensor& /*tensor*/) {}
  /// Keeps a GPU busy for at least that long, so that later work queues up behind.
  virtual void delay(double /*seconds*/) {}

  // These two need `capture_mutex`, inside `run`. Other threads may go on issuing transfers, but
  // must not compute on a GPU.
  /// Calls `work`, but throws if that makes the host wait for the device, which no graph can hold.
  virtual void forbid_waits(c10::function_ref<void()> work) { work(); }
  /// Calls `work`, whose tensor operations are recorded and not done. What it allocates stays the
  /// graph's. Each replay draws from `generators` as they are then. Throws if that is not possible.
  virtual std::unique_ptr<Graph> capture(c10::function_ref<void()> work,
                                         std::span<const at::Generator> generators);

  /// Blocks the calling thread until the work so far is done.
  void synchronize() {
    if (const EventPtr event = record()) {
      event->wait();
    }
  }

 private:
  EventPtr record_pooled(bool timed);
  virtual std::unique_ptr<Event> new_event(bool /*timed*/) { return nullptr; }
  /// Moves an event of this device to the end of the work so far.
  virtual void mark(Event& /*event*/) {}

  at::Device device_;
  std::shared_ptr<EventPool> events_;
};

/// NCCL communicators for some GPUs of this process, one each. Only one thread of a pipeline may
/// use its communicators.
class Communicator {
 public:
  virtual ~Communicator() = default;

  /// From the first GPU to the last. Issues the sends and the receives as one group. Each pair is
  /// dense, with equal strides.
  virtual void transmit(std::span<const at::Tensor> from, Stream& sender,
                        std::span<const at::Tensor> to, Stream& receiver) = 0;
  /// Replaces each GPU's contiguous tensor of real numbers with the sum of all.
  virtual void all_reduce(std::span<const at::Tensor> tensors,
                          std::span<const std::unique_ptr<Stream>> streams) = 0;
  /// Throws if a transfer has failed since.
  virtual void check() = 0;
  /// Gives up unfinished transfers, so that their streams can go on. No transfer may follow.
  virtual void abort() noexcept = 0;
  [[nodiscard]] virtual bool is_aborted() const = 0;
};

/// A process group of GPUs that one pipeline has finished with, kept for the next.
struct IdleProcessGroup {
  IdleProcessGroup(std::unique_ptr<ProcessGroup> idle, std::int64_t its_signature)
      : group(std::move(idle)), signature(its_signature) {}
  ~IdleProcessGroup() {
    if (group) {
      group->close();
    }
  }

  std::unique_ptr<ProcessGroup> group;
  /// Equal on ranks that hold the same process group and have made the same number of transfers
  /// over it.
  std::int64_t signature;
};
/// By this process's GPU, and the ranks.
using ProcessGroupPool = Pool<std::pair<int, std::vector<int>>, IdleProcessGroup>;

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
  /// An idle communicator between these GPUs, or else a new one, which takes NCCL about a second.
  /// The communicator must be idle again, or aborted, when it is released.
  std::shared_ptr<Communicator> connect(const std::vector<at::Device>& gpus);
  /// Connects a GPU each of several processes.
  virtual std::unique_ptr<ProcessGroup> join(const GroupOptions& group_options);
  ProcessGroupPool& idle_groups() { return groups_; }
  /// Uninitialised host memory that a GPU can copy to and from without blocking.
  virtual at::Tensor pinned_like(const at::Tensor& tensor, at::MemoryFormat format);
  [[nodiscard]] virtual bool is_pinned(const at::Tensor& /*tensor*/) const { return false; }

  // These two let a back end simulate GPUs in host memory.
  [[nodiscard]] virtual at::Device memory_of(at::Device device) const { return device; }
  [[nodiscard]] virtual at::Device device_of(const at::Tensor& tensor) const {
    return tensor.device();
  }

 protected:
  /// For the streams of GPUs.
  [[nodiscard]] const std::shared_ptr<EventPool>& events() const { return events_; }

 private:
  using CommunicatorPool = Pool<std::vector<int>, Communicator>;

  virtual std::unique_ptr<Communicator> new_communicator(const std::vector<int>& gpus);

  std::shared_ptr<EventPool> events_ = std::make_shared<EventPool>();
  std::shared_ptr<CommunicatorPool> communicators_ = std::make_shared<CommunicatorPool>();
  ProcessGroupPool groups_;
};

/// Held by a stage that captures. libtorch allows a process one capture at a time; and a capture
/// frees memory on every GPU, which can hang if it falls between the launches of one NCCL group.
std::mutex& capture_mutex();

/// The back end that the build chose.
Backend& system_backend();

}  // namespace millrace
