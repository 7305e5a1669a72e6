#include "runtime/comm/rendezvous.h"

#include <millrace/error.h>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <algorithm>
#include <numeric>
#include <random>
#include <thread>

#include "runtime/comm/launch.h"
#include "runtime/util/errors.h"
#include "runtime/util/interrupt.h"

namespace millrace {
namespace {

using Deadline = std::chrono::steady_clock::time_point;

std::shared_ptr<c10d::Store> shared(c10::intrusive_ptr<c10d::Store> store) {
  c10d::Store* const plain = store.get();
  return {plain, [keep = std::move(store)](c10d::Store*) {}};
}

std::string random_name() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

std::string hello_key(int rank) { return fmt::format("millrace/hello/{}", rank); }
std::string welcome_key(const std::string& name) { return "millrace/welcome/" + name; }
std::string present_key(const std::string& attempt, int rank) {
  return fmt::format("millrace/{}/present/{}", attempt, rank);
}
std::string absent_key(const std::string& attempt) {
  return fmt::format("millrace/{}/absent", attempt);
}

/// Sleeps a moment, unless the time is up.
bool may_retry(Deadline deadline) {
  throw_if_interrupted();
  std::this_thread::sleep_for(std::chrono::milliseconds(5));
  return std::chrono::steady_clock::now() < deadline;
}

double in_seconds(std::chrono::milliseconds time) {
  return std::chrono::duration<double>(time).count();
}

}  // namespace

Rendezvous::Rendezvous(const Launch& launch, std::chrono::milliseconds timeout)
    : launch_(launch), timeout_(timeout) {
  c10d::TCPStoreOptions options{.port = static_cast<std::uint16_t>(launch.port),
                                .isServer = launch.rank == 0 && !launch.launcher_has_store,
                                .waitWorkers = false,
                                .timeout = timeout};
  const auto cannot_serve = [&](const std::string& cause) {
    return Error(fmt::format(
        "rank 0 cannot serve the others at {}:{}; see to MASTER_ADDR and MASTER_PORT. {}",
        launch.master, launch.port, cause));
  };
  std::string address = store_address(launch);
  if (options.isServer) {
    try {
      const Listener listener = listen_for_ranks(launch);
      address = listener.address;
      options.masterListenFd = listener.socket;
    } catch (const std::system_error& error) {
      // torch.distributed may serve a store there already, and then that one is shared.
      options.multiTenant = error.code() == std::errc::address_in_use;
      if (!options.multiTenant) {
        throw cannot_serve(error.code().message());
      }
    }
  }
  try {
    store_ = shared(c10::make_intrusive<c10d::TCPStore>(address, options));
    launch.rank == 0 ? call_the_roll() : answer_the_roll();
  } catch (const c10::Error&) {
    const std::string cause = first_line(message_of(std::current_exception()));
    if (options.isServer) {
      throw cannot_serve(cause);
    }
    throw RankLost(fmt::format("{} cannot be reached at {}:{}, or has given up. {}",
                               launch.launcher_has_store ? "the launcher" : "rank 0", launch.master,
                               launch.port, cause),
                   0);
  }
}

void Rendezvous::call_the_roll() {
  const Deadline deadline = std::chrono::steady_clock::now() + timeout_;
  attempt_ = random_name();
  std::vector<int> absent(launch_.size - 1);
  std::iota(absent.begin(), absent.end(), 1);
  do {
    std::erase_if(absent, [&](int rank) { return store_->check({present_key(attempt_, rank)}); });
    for (const int rank : absent) {
      // An earlier attempt's greeting gets an answer too, which nobody reads.
      if (store_->check({hello_key(rank)})) {
        store_->set(welcome_key(store_->get_to_str(hello_key(rank))), attempt_);
      }
    }
  } while (!absent.empty() && may_retry(deadline));

  store_->set(absent_key(attempt_), fmt::to_string(fmt::join(absent, ", ")));
  if (!absent.empty()) {
    // The others need a moment to read that, if this process serves the store.
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
    throw RankLost(fmt::format("rank {} of {} did not join within {} s", fmt::join(absent, ", "),
                               launch_.size, in_seconds(timeout_)),
                   absent.front());
  }
}

void Rendezvous::answer_the_roll() {
  const auto await = [&](const std::string& key, std::chrono::milliseconds timeout) {
    const Deadline deadline = std::chrono::steady_clock::now() + timeout;
    while (!store_->check({key})) {
      if (!may_retry(deadline)) {
        throw RankLost(fmt::format("rank 0 did not join within {} s", in_seconds(timeout_)), 0);
      }
    }
    return store_->get_to_str(key);
  };
  const std::string name = random_name();
  store_->set(hello_key(launch_.rank), name);
  attempt_ = await(welcome_key(name), timeout_);
  store_->set(present_key(attempt_, launch_.rank), name);
  if (const std::string absent = await(absent_key(attempt_), timeout_ + std::chrono::seconds(1));
      !absent.empty()) {
    throw RankLost(fmt::format("rank {} of {} did not join within {} s", absent, launch_.size,
                               in_seconds(timeout_)),
                   std::stoi(absent));
  }
}

GroupOptions Rendezvous::group_options(const std::string& name,
                                       const std::vector<int>& ranks) const {
  const std::string prefix =
      fmt::format("millrace/{}/{}/{}", attempt_, name, fmt::join(ranks, ","));
  return {.store = shared(c10::make_intrusive<c10d::PrefixStore>(
              prefix, c10::intrusive_ptr<c10d::Store>::reclaim_copy(store_.get()))),
          .ranks = ranks,
          .place = static_cast<int>(std::ranges::find(ranks, launch_.rank) - ranks.begin()),

          .timeout = timeout_};
}

}  // namespace millrace
