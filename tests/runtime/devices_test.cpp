#include "runtime/device/devices.h"

#include <millrace/error.h>

#include <unistd.h>

#include <fstream>
#include <future>

#include "runtime/comm/comm_thread.h"
#include "runtime/device/cpu.h"
#include "runtime/device/threads.h"
#include "runtime/util/errors.h"
#include "tests/support/audit.h"
#include "tests/support/checks.h"
#include "tests/support/folder.h"

namespace millrace::test {
namespace {

std::vector<int> gpus_for(const std::vector<std::string>& names, int stages) {
  const Audit backend({.gpus = 3});
  std::vector<int> numbers;
  for (const at::Device device : spread(find_devices(names, backend), stages)) {
    numbers.push_back(device.index());
  }
  return numbers;
}

TEST(Devices, NeighboursShareWhenThereAreTooFew) {
  EXPECT_THAT(gpus_for({}, 2), testing::ElementsAre(0, 1));
  EXPECT_THAT(gpus_for({"auto"}, 6), testing::ElementsAre(0, 0, 1, 1, 2, 2));
  EXPECT_THAT(gpus_for({"cuda:2", "cpu"}, 3), testing::ElementsAre(2, 2, -1));
  EXPECT_THAT([] { gpus_for({"cuda:3"}, 1); }, throws<InvalidArgument>("'cuda:0' to 'cuda:2'"));
}

TEST(Devices, WithoutAGpuTheDefaultIsTheCpuAndCudaIsRefusedWithTheReason) {
  const Backend backend;
  EXPECT_THAT(find_devices({}, backend), testing::ElementsAre(at::Device(at::kCPU)));
  EXPECT_THAT([&] { find_devices({"cuda"}, backend); }, throws<InvalidArgument>("has no CUDA"));
}

TEST(Devices, GpusThatCannotBeUsedAreAnErrorUnlessTheCpuIsAskedFor) {
  struct OldDriver : Backend {
    void describe(SystemInfo& info) const override {
      info.why_no_gpus = "the driver is too old";
      info.gpus_unusable = true;
    }
  } const backend;
  for (const std::vector<std::string>& names : {std::vector<std::string>{}, {"auto"}, {"cuda"}}) {
    EXPECT_THAT([&] { find_devices(names, backend); }, throws<InvalidArgument>("too old"));
  }
  EXPECT_THAT(find_devices({"cpu"}, backend), testing::ElementsAre(at::Device(at::kCPU)));
}

/// The share for a process of two threads, after 10 s on the first allowed core.
double contention_with(double running, double waiting, int busy_ticks, int stolen_ticks = 0) {
  const ScratchFolder root;
  const auto write = [&](double scale) {
    for (const char* thread : {"proc/7/task/7", "proc/7/task/8"}) {
      std::filesystem::create_directories(root.path() / thread);
      std::ofstream(root.path() / thread / "schedstat")
          << std::fixed << 5e9 + scale * running * 5e8 << ' ' << scale * waiting * 5e8 << " 3\n";
    }
    std::ofstream(root.path() / "proc/stat")
        << "cpu  " << 99999 * scale << " 0 0 0 0 0 0 0\ncpu" << std::stoi(allowed_cores()) << ' '
        << 500 + scale * busy_ticks << " 0 0 0 0 0 0 " << scale * stolen_ticks << "\ncpu9999 "
        << 1000 * scale << " 0 0 0 0 0 0 0\nintr 1\n";
  };
  write(0);
  ContentionMeter meter({7}, root.path());
  write(1);
  return meter.take_share();
}

TEST(ContentionMeter, CountsOnlyTimeThatOthersTookFromUs) {
  EXPECT_NEAR(contention_with(5, 5, 1000), 0.5, 1e-9);
  EXPECT_NEAR(contention_with(10, 10, 1000), 0, 1e-9) << "our threads wait for each other";
  EXPECT_NEAR(contention_with(2, 0, 1000), 0, 1e-9) << "others use the core that we leave idle";
  EXPECT_NEAR(contention_with(8, 0, 800, 200), 0.2, 1e-9) << "the hypervisor takes it";
  EXPECT_EQ(contention_with(0, 0, 1000), 0) << "a kernel without statistics";
}

TEST(SpinLimiter, StepsInWhileItsThreadQueuesForACore) {
  if (thread_times().running == 0) {
    GTEST_SKIP() << "this kernel keeps no scheduler statistics";
  }
  std::vector<std::jthread> rivals;
  while (std::ssize(rivals) < 3 * static_cast<int>(std::thread::hardware_concurrency())) {
    rivals.emplace_back([](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
      }
    });
  }
  SpinLimiter limiter;
  EXPECT_FALSE(limiter.is_limiting());
  const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  while (!limiter.is_limiting() && std::chrono::steady_clock::now() < end) {
    limiter.poll();
  }
  EXPECT_TRUE(limiter.is_limiting());
}

std::optional<int> quota_with(const std::map<std::string, std::string>& files) {
  const std::filesystem::path root = testing::TempDir() + "millrace-" + std::to_string(getpid());
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  }
  const std::optional<int> quota = cpu_quota(root);
  std::filesystem::remove_all(root);
  return quota;
}

TEST(CpuQuota, IsTheTightestLimitOfAnyAncestor) {
  EXPECT_EQ(quota_with({}), std::nullopt);
  EXPECT_EQ(quota_with({{"proc/self/cgroup", "0::/\n"}, {"sys/fs/cgroup/cpu.max", "max 100000\n"}}),
            std::nullopt);
  EXPECT_EQ(quota_with({{"proc/self/cgroup", "0::/pod/job\n"},
                        {"sys/fs/cgroup/pod/cpu.max", "250000 100000\n"},
                        {"sys/fs/cgroup/pod/job/cpu.max", "800000 100000\n"}}),
            3);
  EXPECT_EQ(quota_with({{"proc/self/cgroup", "5:memory:/x\n4:cpu,cpuacct:/hidden\n"},
                        {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "200000\n"},
                        {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n"}}),
            2);
}

/// Its transfers never arrive.
struct StuckBackend : Backend {
  struct Moment : Event {
    explicit Moment(bool has_come) : come(has_come) {}
    [[nodiscard]] bool done() const override { return come; }
    void wait() const override {}
    [[nodiscard]] double seconds_since(const Event&) const override { return 0; }
    bool come;
  };
  struct StuckStream : Stream {
    using Stream::Stream;
    std::unique_ptr<Event> new_event(bool) override { return std::make_unique<Moment>(false); }
  };
  struct StuckCommunicator : Communicator {
    void transmit(std::span<const Tensor>, Stream&, std::span<const Tensor>, Stream&) override {}
    void all_reduce(std::span<const Tensor>, std::span<const std::unique_ptr<Stream>>) override {}
    [[nodiscard]] bool is_aborted() const override { return aborted; }
    void check() override {}
    void abort() noexcept override { aborted = true; }
    bool aborted = false;
  };

  std::unique_ptr<Stream> new_stream(at::Device device, Purpose) override {
    return std::make_unique<StuckStream>(device, events());
  }
  [[nodiscard]] at::Device memory_of(at::Device) const override { return at::kCPU; }
};

TEST(CommThread, AbortsATransferThatNeverArrives) {
  StuckBackend backend;
  Route route(backend, {at::kCUDA, 0}, {at::kCUDA, 1},
              std::make_unique<StuckBackend::StuckCommunicator>());
  std::promise<std::string> failure;
  {
    CommThread comm_thread(
        {route.communicator()},
        [&](const std::exception_ptr& error) { failure.set_value(message_of(error)); },
        std::chrono::milliseconds(30));
    comm_thread.send(route, {.ready = std::make_shared<StuckBackend::Moment>(true)},
                     [](const auto&) {});
    EXPECT_THAT(failure.get_future().get(), testing::HasSubstr("has not arrived"));
  }
  EXPECT_TRUE(route.communicator()->is_aborted());
}

}  // namespace
}  // namespace millrace::test
