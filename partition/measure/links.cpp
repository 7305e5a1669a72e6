#include "partition/measure/links.h"

#include <ATen/ops/full.h>
#include <c10/util/ScopeExit.h>

#include <chrono>
#include <future>

#include "partition/measure/dry_run.h"
#include "partition/solve/calibration.h"
#include "runtime/comm/route.h"
#include "runtime/util/channel.h"
#include "runtime/util/numbers.h"

namespace millrace {
namespace {

/// A sender on the calling thread, and a receiver on another.
class LinkRun {
 public:
  LinkRun(Backend& backend, at::Device from, at::Device to, Link link)
      : backend_(backend), to_(to), route_(connect(backend, from, to, link)) {}

  [[nodiscard]] bool copies() const { return route_ != nullptr; }

  void receive() {
    const auto end = c10::make_scope_exit([&] { arrivals_.close(); });
    run_as_a_stage(backend_, to_, 1, [&](Stream& stream) {
      while (const std::optional<Payload> sent = payloads_.pop()) {
        const Payload payload = route_ ? route_->carry(*sent) : *sent;
        open(payload, stream);
        if (!route_ && payload.tensors.front().numel() > 1) {
          std::ignore = payload.tensors.front().sum();
        }
        stream.synchronize();
        arrivals_.push(Clock::now());
      }
    });
  }

  double typical_seconds(Stream& stream, std::int64_t elements) {
    constexpr int kMessages = 9;
    std::vector<double> seconds;
    for (int message = 0; message < kMessages; ++message) {
      const at::Tensor tensor = at::full({elements}, 1.0, backend_.memory_of(stream.device()));
      stream.synchronize();
      const Clock::time_point start = Clock::now();
      payloads_.push({{tensor}, stream.record()});
      seconds.push_back(
          std::chrono::duration<double>(arrivals_.pop().value_or(start) - start).count());
    }
    return median(seconds);
  }

  void close() { payloads_.close(); }

 private:
  using Clock = std::chrono::steady_clock;

  Backend& backend_;
  at::Device to_;
  std::unique_ptr<Route> route_;
  Channel<Payload> payloads_;
  Channel<Clock::time_point> arrivals_;
};

}  // namespace

LinkProfile measure_link(Backend& backend, at::Device from, at::Device to, Link link) {
  // Enough to hide the latency: a GPU's links are that much faster.
  const std::int64_t elements = from.is_cpu() && to.is_cpu() ? 1 << 20 : 1 << 23;
  LinkRun dry_run(backend, from, to, link);
  LinkProfile profile{.from = from.str(), .to = to.str(), .copies = dry_run.copies()};
  std::future<void> receiver = std::async(std::launch::async, [&] { dry_run.receive(); });
  {
    const auto end = c10::make_scope_exit([&] { dry_run.close(); });
    run_as_a_stage(backend, from, 1, [&](Stream& stream) {
      profile.latency = dry_run.typical_seconds(stream, 1);
      const double seconds = dry_run.typical_seconds(stream, elements);
      const double bytes =
          static_cast<double>(elements) * static_cast<double>(c10::get_default_dtype().itemsize());
      profile.bandwidth = bytes / std::max({seconds - profile.latency, seconds / 2, 1e-9});
    });
  }
  receiver.get();
  return profile;
}

}  // namespace millrace
