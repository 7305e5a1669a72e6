#include "runtime/device/cpu_load.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <sstream>
#include <string>
#include <utility>

#include "runtime/device/cpu_quota.h"

namespace millrace {

ThreadTimes thread_times(const std::filesystem::path& folder) {
  ThreadTimes nanoseconds;
  std::ifstream(folder / "schedstat") >> nanoseconds.running >> nanoseconds.waiting;
  return {nanoseconds.running / 1e9, nanoseconds.waiting / 1e9};
}

ContentionMeter::ContentionMeter(std::vector<int> pids, std::filesystem::path root)
    : pids_(std::move(pids)), proc_(std::move(root /= "proc")), last_(read()) {}

ContentionMeter::Reading ContentionMeter::read() const {
  Reading reading;
  for (const int pid : pids_) {
    std::error_code ended;
    for (std::filesystem::directory_iterator thread(proc_ / std::to_string(pid) / "task", ended);
         !ended && thread != std::filesystem::directory_iterator(); thread.increment(ended)) {
      reading.threads[*thread] = thread_times(*thread);
    }
  }

  const std::string cores = " " + allowed_cores();
  const auto ticks_a_second = static_cast<double>(::sysconf(_SC_CLK_TCK));
  std::ifstream statistics(proc_ / "stat");
  for (std::string line; std::getline(statistics, line) && line.starts_with("cpu");) {
    std::istringstream words(line);
    std::string name;
    std::array<double, 8> ticks{};
    words >> name;
    for (double& each : ticks) {
      words >> each;
    }
    if (cores.find(" " + name.substr(3) + " ") != std::string::npos) {
      const auto [user, nice, system, idle, io_wait, interrupts, soft_interrupts, steal] = ticks;
      reading.busy += (user + nice + system) / ticks_a_second;
      reading.stolen += steal / ticks_a_second;
    }
  }
  return reading;
}

double ContentionMeter::take_share() {
  Reading before = std::exchange(last_, read());
  ThreadTimes own;
  for (const auto& [thread, now] : last_.threads) {
    own.running += std::max(now.running - before.threads[thread].running, 0.0);
    own.waiting += std::max(now.waiting - before.threads[thread].waiting, 0.0);
  }
  if (own.running == 0) {
    return 0;
  }
  const double busy = std::max(last_.busy - before.busy, own.running);
  const double lost = std::min(own.waiting, busy - own.running) +
                      (last_.stolen - before.stolen) * own.running / busy;
  return lost / (own.running + lost);
}

}  // namespace millrace
