#include "runtime/device/threads.h"

#include <ATen/Parallel.h>
#include <c10/core/AutogradState.h>
#include <c10/util/thread_name.h>

#include <future>
#include <mutex>

namespace millrace {

namespace {

/// cuDNN would advise on each call to flatten an RNN's weights, whose memory is not the user's to
/// arrange while a stage has them.
class WithoutRnnAdvice final : public c10::WarningHandler {
  void process(const c10::Warning& warning) override {
    if (!warning.msg().starts_with("RNN module weights are not part of")) {
      WarningHandler::process(warning);
    }
  }
};

void run_as_stage(const std::function<void()>& work) {
  // Otherwise all stages on a GPU would queue for autograd's one thread for that device.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  WithoutRnnAdvice handler;
  const c10::WarningUtils::WarningHandlerGuard filter(&handler);
  work();
}

}  // namespace

std::jthread start_compute_thread(int compute_threads, std::function<void()> work) {
  // The count belongs to the thread that sets it, but also becomes the default for new threads.
  static std::mutex default_count;
  const std::lock_guard lock(default_count);
  const int callers = at::get_num_threads();

  std::promise<void> promise;
  const std::future<void> configured = promise.get_future();
  std::jthread thread(
      [compute_threads, work = std::move(work), promise = std::move(promise)]() mutable {
        // A thread's first look at the count resets it to the default.
        if (at::get_num_threads() != compute_threads) {
          at::set_num_threads(compute_threads);
        }
        promise.set_value();
        run_as_stage(work);
      });
  configured.wait();
  at::set_num_threads(callers);
  return thread;
}

std::jthread start_helper_thread(const char* name, std::function<void()> work) {
  return start_compute_thread(1, [name, work = std::move(work)] {
    c10::setThreadName(name);
    work();
  });
}

}  // namespace millrace
