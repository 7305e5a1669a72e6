#include "runtime/device/threads.h"

#include <ATen/Parallel.h>
#include <c10/core/AutogradState.h>
#include <c10/util/thread_name.h>
#include <dlfcn.h>

#include <future>
#include <mutex>
#include <thread>
#include <utility>

namespace millrace {
namespace {

constexpr std::chrono::milliseconds kPollInterval{50};
/// Of the time that the thread wanted a core. The pipeline's own helpers take far less.
constexpr double kCrowdedShare = 0.2;
constexpr std::chrono::seconds kCalmBeforeSpinning{1};

/// An OpenMP team with a thread for each core, all asleep.
///
/// The spin count can be set only before libtorch is loaded. But the OpenMP runtimes of GCC and
/// LLVM all but stop spinning while they manage more threads than there are cores.
class IdleTeam {
 public:
  IdleTeam()
      : leader_([ended = end_.get_future()] {
          c10::setThreadName("idle team");
          // Looked up, so as to get libtorch's runtime, if it has one.
          using Parallel = void (*)(void (*)(void*), void*, unsigned, unsigned);
          const auto parallel = reinterpret_cast<Parallel>(::dlsym(RTLD_DEFAULT, "GOMP_parallel"));
          const auto cores =
              reinterpret_cast<int (*)()>(::dlsym(RTLD_DEFAULT, "omp_get_num_procs"));
          if (parallel != nullptr && cores != nullptr) {
            // The team lives on until its leader ends.
            parallel([](void* /*context*/) {}, nullptr, cores(), 0);
          }
          ended.wait();
        }) {}
  ~IdleTeam() { end_.set_value(); }
  IdleTeam(const IdleTeam&) = delete;
  IdleTeam& operator=(const IdleTeam&) = delete;

  /// One serves all stages.
  static std::shared_ptr<IdleTeam> shared() {
    static std::mutex mutex;
    static std::weak_ptr<IdleTeam> current;
    const std::lock_guard lock(mutex);
    std::shared_ptr<IdleTeam> team = current.lock();
    if (!team) {
      current = team = std::make_shared<IdleTeam>();
    }
    return team;
  }

 private:
  std::promise<void> end_;
  std::jthread leader_;
};

}  // namespace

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

void SpinLimiter::poll() {
  const Clock::time_point now = Clock::now();
  if (now - polled_at_ < kPollInterval) {
    return;
  }
  polled_at_ = now;
  const ThreadTimes before = std::exchange(times_, thread_times());
  const double waited = times_.waiting - before.waiting;
  if (waited > kCrowdedShare * (waited + times_.running - before.running)) {
    crowded_at_ = now;
    idle_team_ = IdleTeam::shared();
  } else if (now - crowded_at_ > kCalmBeforeSpinning) {
    idle_team_.reset();
  }
}

}  // namespace millrace
