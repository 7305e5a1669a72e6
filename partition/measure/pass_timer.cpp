#include "partition/measure/pass_timer.h"

#include <algorithm>
#include <chrono>

namespace millrace {

double PassTimer::seconds_for(c10::function_ref<void()> pass) {
  using Clock = std::chrono::steady_clock;
  const std::size_t index = next_++;
  if (index < host_seconds_.size()) {
    constexpr double kMargin = 50e-6;
    // The first series may have spent seconds on choosing kernels.
    constexpr double kLongestDelay = 5e-3;
    stream_.delay(std::min(2 * host_seconds_[index] + kMargin, kLongestDelay));
  }
  const EventPtr start = stream_.record_timed();
  const Clock::time_point issued_from = Clock::now();
  pass();
  const double host = std::chrono::duration<double>(Clock::now() - issued_from).count();
  const EventPtr end = stream_.record_timed();
  if (!end) {
    return host;
  }
  host_seconds_.resize(std::max(host_seconds_.size(), next_), host);
  host_seconds_[index] = std::min(host_seconds_[index], host);
  end->wait();
  const double device = end->seconds_since(*start);
  return graphed_ ? device : std::max(device, host);
}

}  // namespace millrace
