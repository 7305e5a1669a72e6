#include "runtime/device/cuda/nccl_process_group.h"

#include <c10/util/env.h>

#define USE_C10D_NCCL
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <stdexcept>

#include "runtime/device/c10d.h"
#include "runtime/device/cuda/nccl_communicator.h"

namespace millrace {
namespace {

class NcclProcessGroup final : public ProcessGroup {
 public:
  explicit NcclProcessGroup(c10::intrusive_ptr<c10d::Backend> backend)
      : backend_(std::move(backend)) {}

  void exchange(std::span<const at::Tensor> sends, std::span<const at::Tensor> receives) override {
    const std::lock_guard lock(issuing_);
    check();
    backend_->startCoalescing();
    start_exchange(*backend_, sends, receives);
    // Waiting without a timeout holds the stream back, and not the host.
    backend_->endCoalescing()->wait();
  }

  void all_reduce(const at::Tensor& tensor) override {
    const std::lock_guard lock(issuing_);
    check();
    std::vector one{tensor};
    backend_->allreduce(one)->wait();
  }

  void check() override {
    // No Error, since another process may be about to report the cause.
    if (is_closed_ || backend_->getError() != c10d::ErrorType::SUCCESS) {
      throw std::runtime_error("NCCL has failed or timed out; NCCL_DEBUG=WARN shows why");
    }
  }

  void close() noexcept override {
    is_closed_ = true;
    try {
      // An abort frees the communicator under a call, unless that call is stuck and needs it.
      const std::unique_lock lock(issuing_, std::chrono::milliseconds(500));
      backend_->abort();
    } catch (...) {  // NOLINT(bugprone-empty-catch): it has failed already.
    }
  }

 private:
  c10::intrusive_ptr<c10d::Backend> backend_;
  std::timed_mutex issuing_;
  std::atomic<bool> is_closed_ = false;
};

/// By default c10d's watchdog answers an error by sleeping for a minute and ending the process, and
/// leaves a key in the store that stalls a restarted job. It is only to abort the communicator.
void tame_the_watchdog() {
  c10::utils::set_env("TORCH_NCCL_ASYNC_ERROR_HANDLING", std::to_string(c10d::CleanUpOnly).c_str());
  c10::utils::set_env("TORCH_NCCL_DUMP_ON_TIMEOUT", "0", /*overwrite=*/false);
  c10::utils::set_env("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "0", /*overwrite=*/false);
}

}  // namespace

std::unique_ptr<ProcessGroup> make_nccl_group(const GroupOptions& group_options) {
  static std::once_flag once;
  std::call_once(once, tame_the_watchdog);
  const auto options = c10d::ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
  // The heartbeats find a lost rank. This is for a failure of NCCL's network alone.
  options->timeout = std::max(options->timeout, 2 * group_options.timeout);
  options->config.maxCTAs = kMostNcclBlocks;
  return std::make_unique<NcclProcessGroup>(c10::make_intrusive<c10d::ProcessGroupNCCL>(
      store_of(group_options), group_options.place, group_options.size(), options));
}

}  // namespace millrace
