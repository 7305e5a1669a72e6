#include "runtime/device/spin_limiter.h"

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
