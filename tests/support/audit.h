#pragma once

#include <millrace/options.h>

#include <optional>
#include <set>
#include <string>
#include <utility>

#include "partition/measure/watched_allocator.h"
#include "runtime/device/backend.h"
#include "tests/support/race_detector.h"

namespace millrace::test {

/// A back end whose GPUs are host memory and whose streams run at once, so the numbers are those
/// of the CPU. Meanwhile it reports what would have raced on real ones.
///
/// It learns of every tensor operation from libtorch's dispatcher, and of every allocation and
/// release from the allocator, so the runtime cannot forget to tell it. One may exist at a time.
class Audit final : public Backend {
 public:
  using Role = RaceDetector::Role;

  struct Settings {
    int gpus = 2;
    /// Where the caller's tensors are said to be.
    at::Device callers_device = at::kCPU;
    /// Sleep for a random moment around events.
    bool jitter = false;

    // Faults, to show that the audit can fail.
    /// Streams of the first role do not wait for events of the second.
    std::optional<std::pair<Role, Role>> dropped_wait{};
    std::optional<Role> dropped_retain{};
    /// A communicator fails after this many transfers.
    std::optional<int> transfers_until_failure{};
    /// After this many exchanges, a process group is aborted as c10d's watchdog does it: the
    /// exchange returns, but what it was to receive is not there.
    std::optional<int> exchanges_until_abort{};
    /// Each transfer over this link takes some milliseconds.
    std::optional<Link> slow_link{};

    /// What each GPU claims to be; by default, the host.
    std::vector<DeviceInfo> gpu_kinds{};
  };

  /// A transfer between the GPUs of several processes, in tensors. An all-reduce has none.
  struct Crossing {
    std::vector<int> ranks{};
    std::size_t sends = 0;
    std::size_t receives = 0;

    bool operator==(const Crossing&) const = default;
  };

  struct Counts {
    /// Times that a worker made the host wait for its GPU.
    int worker_synchronizations = 0;
    int communicator_transfers = 0;
    int communicator_all_reduces = 0;
    int pinned_buffers = 0;
    /// Copied from a GPU to pinned memory.
    std::int64_t bytes_downloaded = 0;
    int captures = 0;
    int events_made = 0;
    int timed_events_recorded = 0;
    /// Communicators and process groups.
    int communicators_made = 0;
    /// Or process groups.
    std::size_t threads_using_communicators = 0;
    std::vector<Crossing> crossings{};
  };

  explicit Audit(const Settings& settings);
  ~Audit() override;
  Audit(const Audit&) = delete;
  Audit& operator=(const Audit&) = delete;

  [[nodiscard]] static std::set<std::string> findings();
  /// Since the last call.
  static Counts take_counts();

  void describe(SystemInfo& info) const override;
  [[nodiscard]] DeviceInfo inspect(at::Device device) const override;
  std::unique_ptr<Stream> new_stream(at::Device device, Purpose purpose) override;
  std::unique_ptr<Stream> current_stream(at::Device device) override;
  std::unique_ptr<ProcessGroup> join(const GroupOptions& group_options) override;
  at::Tensor pinned_like(const at::Tensor& tensor, at::MemoryFormat format) override;
  [[nodiscard]] bool is_pinned(const at::Tensor& tensor) const override;
  [[nodiscard]] at::Device memory_of(at::Device device) const override;
  [[nodiscard]] at::Device device_of(const at::Tensor& tensor) const override;

 private:
  std::unique_ptr<Communicator> new_communicator(const std::vector<int>& gpus) override;

  Settings settings_;
  std::optional<WatchedAllocator> allocations_;
  std::map<int, int> callers_streams_;
};

}  // namespace millrace::test
