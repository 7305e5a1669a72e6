#include "runtime/comm/gloo.h"

#include <pthread.h>

#include <chrono>
#include <csignal>
#include <future>
#include <mutex>
#include <stdexcept>
#include <stop_token>
#include <string>
#include <vector>

// libtorch ships its Gloo back end's header without Gloo's own. The build supplies empty ones, and
// this is all that it needs of them. None of it is used here, or changes a class's layout.
// NOLINTBEGIN(readability-identifier-naming)
namespace gloo {
class Context {
 public:
  void setTimeout(std::chrono::milliseconds timeout);
};
namespace transport {
class UnboundBuffer;
}
namespace rendezvous {
class Store {
 public:
  virtual ~Store();
  virtual void set(const std::string& key, const std::vector<char>& value) = 0;
  virtual std::vector<char> get(const std::string& key) = 0;
  virtual void wait(const std::vector<std::string>& keys) = 0;
  virtual void wait(const std::vector<std::string>& keys,
                    const std::chrono::milliseconds& timeout) = 0;
};
}  // namespace rendezvous
}  // namespace gloo
// NOLINTEND(readability-identifier-naming)

#define USE_C10D_GLOO
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "runtime/comm/launch.h"
#include "runtime/device/c10d.h"

namespace millrace {
namespace {

constexpr std::chrono::milliseconds kForEver = std::chrono::years(10);

class GlooProcessGroup final : public ProcessGroup {
 public:
  explicit GlooProcessGroup(c10::intrusive_ptr<c10d::Backend> backend)
      : backend_(std::move(backend)) {}

  void exchange(std::span<const at::Tensor> sends, std::span<const at::Tensor> receives) override {
    for (const c10::intrusive_ptr<c10d::Work>& work : start_exchange(*backend_, sends, receives)) {
      // When a connection closes, Gloo fails the transfers that are yet to start, and forgets one
      // that is half done.
      const std::stop_callback wake(closed_.get_token(), [&work] { work->abort(); });
      if (!work->wait(kForEver)) {
        throw std::runtime_error("the connection has been closed");
      }
    }
  }

  void all_reduce(const at::Tensor& tensor) override {
    std::vector one{tensor};
    c10d::AllreduceOptions options;
    options.timeout = kForEver;
    // c10d's flight recorder, which all groups share, changes a map outside its lock.
    static std::mutex recorder;
    std::unique_lock lock(recorder);
    const c10::intrusive_ptr<c10d::Work> work = backend_->allreduce(one, options);
    lock.unlock();
    work->wait();
  }

  /// Gloo has no abort, but a receive that times out closes all of a group's connections.
  void close() noexcept override {
    constexpr int kNeverSent = 1;
    for (int peer = 0; peer < backend_->getSize(); ++peer) {
      try {
        if (peer != backend_->getRank()) {
          std::vector one{at::empty({1}, at::kByte)};
          backend_->recv(one, peer, kNeverSent)->wait(std::chrono::milliseconds(1));
        }
      } catch (...) {  // NOLINT(bugprone-empty-catch): as intended, or this peer has closed first.
      }
    }
    closed_.request_stop();
  }

 private:
  c10::intrusive_ptr<c10d::Backend> backend_;
  std::stop_source closed_;
};

/// Gloo writes to closed connections, from any thread, as if under Python. Unlike ignoring the
/// signal, a handler does not pass to child processes.
void survive_broken_pipes() {
  struct sigaction action = {};
  ::sigaction(SIGPIPE, nullptr, &action);
  if (action.sa_handler == SIG_DFL) {
    action.sa_handler = [](int /*signal*/) {};
    ::sigaction(SIGPIPE, &action, nullptr);
  }
}

auto device_for(const Launch& launch) {
  using c10d::ProcessGroupGloo;
  if (const std::optional<std::string> names = from_environment("GLOO_SOCKET_IFNAME")) {
    return ProcessGroupGloo::createDeviceForInterface(names->substr(0, names->find(',')));
  }
  const std::optional<std::string> address = own_address(launch);
  return address ? ProcessGroupGloo::createDeviceForHostname(*address)
                 : ProcessGroupGloo::createDefaultDevice();
}

}  // namespace

Gloo::Gloo(const Launch& launch) {
  survive_broken_pipes();
  // A device's thread spins while a sender holds a connection's lock, so it must not preempt one.
  // It inherits its policy and its name from the thread that makes the device.
  device_ = std::async(std::launch::async, [&] {
              const sched_param no_priority{};
              ::pthread_setschedparam(::pthread_self(), SCHED_BATCH, &no_priority);
              ::pthread_setname_np(::pthread_self(), "gloo");
              return device_for(launch);
            }).get();
}

std::unique_ptr<ProcessGroup> Gloo::connect(const GroupOptions& group_options) const {
  const auto options = c10d::ProcessGroupGloo::Options::create(group_options.timeout);
  options->devices = {device_};
  options->threads = 1;
  return std::make_unique<GlooProcessGroup>(c10::make_intrusive<c10d::ProcessGroupGloo>(
      store_of(group_options), group_options.place, group_options.size(), options));
}

}  // namespace millrace
