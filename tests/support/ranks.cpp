#include "tests/support/ranks.h"

#include <arpa/inet.h>
#include <gtest/gtest.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>

#include "runtime/comm/control_channel.h"
#include "runtime/engine/control_server.h"

namespace millrace::test {
namespace {

int unused_port() {
  const int probe = ::socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  socklen_t size = sizeof address;
  EXPECT_EQ(::bind(probe, reinterpret_cast<sockaddr*>(&address), size), 0);
  EXPECT_EQ(::getsockname(probe, reinterpret_cast<sockaddr*>(&address), &size), 0);
  ::close(probe);
  return ntohs(address.sin_port);
}

class OtherRanks : public testing::Environment {
  void SetUp() override {
    const std::optional<std::string> count = from_environment("MILLRACE_TEST_RANKS");
    if (!count || from_environment("RANK")) {
      return;
    }
    ::setenv("WORLD_SIZE", count->c_str(), 1);
    ::setenv("MASTER_ADDR", "127.0.0.1", 1);
    ::setenv("MASTER_PORT", std::to_string(unused_port()).c_str(), 1);
    std::string program = "/proc/self/exe";
    std::string filter = "--gtest_filter=" + GTEST_FLAG_GET(filter);
    std::string brief = "--gtest_brief=1";
    const std::array<char*, 4> arguments{program.data(), filter.data(), brief.data(), nullptr};
    for (int other = 1; other < std::stoi(*count); ++other) {
      ::setenv("RANK", std::to_string(other).c_str(), 1);
      ASSERT_EQ(::posix_spawn(&processes_.emplace_back(), program.c_str(), nullptr, nullptr,
                              arguments.data(), environ),
                0);
    }
    ::setenv("RANK", "0", 1);
  }

  void TearDown() override {
    if (World* const world = world_of({})) {
      world->leave();
    }
    for (const pid_t process : processes_) {
      int status = -1;
      ::waitpid(process, &status, 0);
      EXPECT_EQ(status, 0) << "another rank has failed";
    }
  }

  std::vector<pid_t> processes_;
};
[[maybe_unused]] const auto* const kOtherRanks = testing::AddGlobalTestEnvironment(new OtherRanks);

template <class Value>
Value from_rank_0(const Value& value) {
  World* const world = world_of({});
  return world == nullptr ? value : ControlChannel(*world).share(value);
}

}  // namespace

State shared(const State& state) { return from_rank_0(state); }

bool shared(bool verdict) { return from_rank_0(verdict); }

void lead_or_follow(const Net& net, const Plan& plan, const Options& options, Backend& backend,
                    const std::function<void(Engine&)>& use) {
  const Cluster cluster(backend, world_of(options));
  if (rank() > 0) {
    ControlServer(flatten(net), plan, options, cluster).serve_to_the_end();
    return;
  }
  Engine engine(flatten(net), plan, options, cluster);
  use(engine);
}

}  // namespace millrace::test
