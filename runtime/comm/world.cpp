#include "runtime/comm/world.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>

#include "runtime/comm/control_channel.h"
#include "runtime/comm/launch.h"
#include "runtime/device/cpu.h"
#include "runtime/device/threads.h"
#include "runtime/util/errors.h"

namespace millrace {
namespace {

using std::chrono::milliseconds;

// The topics of the world's own packets.
constexpr int kHeartbeat = -1;
constexpr int kLoss = -2;
constexpr int kFarewell = -3;

/// How long a rank that leaves waits for the others to have heard it.
constexpr milliseconds kFarewellTimeout{2000};

RankInfo own_info() {
  const SystemInfo system = system_info();
  return {host_name(), allowed_cores(), system.cpu_threads,
          system.gpus, ::getpid(),      system.version};
}

}  // namespace

World::World(const Launch& launch, milliseconds timeout)
    : launch_(launch), timeout_(timeout), rendezvous_(launch, timeout), gloo_(launch) {
  try {
    for (int peer = leads() ? 1 : 0; peer < (leads() ? size() : 1); ++peer) {
      watch(peer);
      if (!heart_.joinable()) {
        heart_ = start_helper_thread("heartbeat", [this] { beat(); });
      }
    }
    share_rank_infos();
  } catch (...) {
    leave();
    throw;
  }
}

World::~World() { leave(); }

void World::share_rank_infos() {
  ControlChannel channel(*this);
  const RankInfos infos = channel.share(channel.gather(own_info()));
  for (int rank = 1; rank < size(); ++rank) {
    if (infos[rank].version != infos.front().version) {
      throw InvalidArgument(fmt::format(R"(rank {} has millrace "{}", but rank 0 has "{}")", rank,
                                        infos[rank].version, infos.front().version));
    }
  }
  const std::lock_guard lock(mutex_);
  rank_infos_ = infos;
}

std::string World::name_of(int rank) const {
  const std::lock_guard lock(mutex_);
  return rank < std::ssize(rank_infos_)
             ? fmt::format("rank {} (on {})", rank, rank_infos_[rank].host)
             : fmt::format("rank {}", rank);
}

std::exception_ptr World::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

void World::send(int rank, Packet packet, Topic topic) {
  packet.header = Json::array({topic, std::move(packet.header)});
  const std::lock_guard lock(mutex_);
  if (const Peer& peer = peers_.at(rank); peer.link && !peer.has_left) {
    peer.link->send(std::move(packet));
  }
}

void World::listen(Topic& topic, const Listener& listener) {
  const std::lock_guard lock(listeners_mutex_);
  topic = ++last_topic_;
  listeners_[topic] = listener;
  if (auto early = early_packets_.extract(topic)) {
    for (auto& [rank, packet] : early.mapped()) {
      listener.on_packet(rank, std::move(packet));
    }
  }
  if (first_bad_news_) {
    listener.on_failure(first_bad_news_);
  }
}

void World::stop_listening(Topic topic) {
  const std::lock_guard lock(listeners_mutex_);
  listeners_.erase(topic);
}

std::unique_ptr<ProcessGroup> World::connect(const std::string& name,
                                             const std::vector<int>& ranks) {
  try {
    return gloo_.connect(group_options(name, ranks));
  } catch (const std::exception&) {
    if (const std::exception_ptr cause = failure()) {
      std::rethrow_exception(cause);
    }
    const int other = ranks.front() == rank() ? ranks.back() : ranks.front();
    throw RankLost(
        fmt::format("{} cannot connect to {}; GLOO_SOCKET_IFNAME chooses the network, and all "
                    "ranks need the same millrace. {}",
                    name_of(rank()), name_of(other),
                    first_line(message_of(std::current_exception()))),
        other);
  }
}

void World::watch(int peer) {
  if (const std::lock_guard lock(mutex_); peers_.contains(peer)) {
    return;
  }
  std::unique_ptr<ProcessGroup> group =
      connect("link", {std::min(rank(), peer), std::max(rank(), peer)});
  const std::lock_guard lock(mutex_);
  peers_[peer].link = std::make_unique<PeerLink>(
      std::move(group), [this, peer](Packet packet) { take(peer, std::move(packet)); },
      [this, peer] { lose(peer, "has ended, or its connection has broken"); });
}

void World::take(int rank, Packet packet) {
  const Topic topic = packet.header.at(0);
  packet.header = Json(std::move(packet.header.at(1)));
  if (topic == kLoss) {
    fail(deserialize<std::exception_ptr>(packet));
  } else if (topic == kFarewell) {
    take_farewell(rank);
  } else if (topic != kHeartbeat) {
    const std::lock_guard lock(listeners_mutex_);
    if (const auto found = listeners_.find(topic); found != listeners_.end()) {
      found->second.on_packet(rank, std::move(packet));
    } else if (topic > last_topic_) {
      early_packets_[topic].emplace_back(rank, std::move(packet));
    }
  }
}

void World::take_farewell(int rank) {
  {
    const std::lock_guard lock(mutex_);
    send(rank, {}, kFarewell);
    peers_.at(rank).has_left = true;
    changed_.notify_all();
    // Rank 0 decides whether another was still needed.
    if (is_leaving_ || (!leads() && rank != 0)) {
      return;
    }
  }
  tell_listeners(std::make_exception_ptr(
      RankLost(name_of(rank) + " has ended while it was still needed", rank)));
}

void World::lose(int rank, std::string_view how) {
  {
    const std::lock_guard lock(mutex_);
    if (Peer& peer = peers_.at(rank); peer.has_left || is_leaving_) {
      peer.has_left = true;
      changed_.notify_all();
      return;
    }
  }
  // First, so that nobody takes the loss for a farewell.
  fail(std::make_exception_ptr(RankLost(fmt::format("{} {}", name_of(rank), how), rank)));
  const std::lock_guard lock(mutex_);
  peers_.at(rank).has_left = true;
  changed_.notify_all();
}

void World::fail(const std::exception_ptr& failure) {
  {
    const std::lock_guard lock(mutex_);
    if (failure_) {
      return;
    }
    failure_ = failure;
    for (const auto& [rank, peer] : peers_) {
      send(rank, serialize(failure), kLoss);
    }
    changed_.notify_all();
  }
  tell_listeners(failure);
}

void World::tell_listeners(const std::exception_ptr& failure) {
  const std::lock_guard lock(listeners_mutex_);
  first_bad_news_ = first_bad_news_ ? first_bad_news_ : failure;
  for (const auto& [topic, listener] : listeners_) {
    listener.on_failure(failure);
  }
}

void World::beat() {
  const milliseconds interval = std::clamp(timeout_ / 20, milliseconds(1), milliseconds(1000));
  // A rank is given up early enough for all to have ended by the timeout.
  const milliseconds longest_silence = timeout_ - std::min(timeout_ / 4, milliseconds(10'000));
  std::unique_lock lock(mutex_);
  while (!changed_.wait_for(lock, interval, [this] { return is_leaving_; })) {
    std::optional<int> silent;
    for (auto& [rank, peer] : peers_) {
      send(rank, {}, kHeartbeat);
      // Counted in beats and not by the clock, so that a job can be suspended as a whole.
      peer.silence = peer.link->take_sign_of_life() ? milliseconds() : peer.silence + interval;
      if (!silent && !peer.has_left && peer.silence >= longest_silence) {
        silent = rank;
      }
    }
    if (silent) {
      lock.unlock();
      lose(*silent,
           fmt::format("is frozen or cut off: {} has heard nothing from it for {:.3g} s",
                       name_of(rank()), std::chrono::duration<double>(longest_silence).count()));
      lock.lock();
    }
  }
}

std::exception_ptr World::give_up(const std::exception_ptr& cause) {
  {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kFarewellTimeout, [this] { return failure_ != nullptr; });
  }
  fail(std::make_exception_ptr(
      RankLost(fmt::format("{} has failed: {}", name_of(rank()), message_of(cause)), rank())));
  return failure();
}

void World::leave() {
  std::vector<std::unique_ptr<PeerLink>> links;
  {
    std::unique_lock lock(mutex_);
    if (std::exchange(is_leaving_, true)) {
      return;
    }
    changed_.notify_all();
    for (const auto& [rank, peer] : peers_) {
      send(rank, {}, kFarewell);
    }
    // Gloo resets a connection that it closes, which would drop what is still on its way.
    changed_.wait_for(lock, failure_ ? kFarewellTimeout / 8 : kFarewellTimeout, [this] {
      return std::ranges::all_of(peers_, [](const auto& peer) { return peer.second.has_left; });
    });
    for (auto& [rank, peer] : peers_) {
      links.push_back(std::move(peer.link));
    }
  }
  heart_ = {};
}

World* world_of(const Options& options) {
  if (options.alone) {
    return nullptr;
  }
  static const Launch kLaunch = find_launch();
  if (kLaunch.size == 1) {
    return nullptr;
  }
  constexpr std::chrono::milliseconds kLongest = std::chrono::days(365);
  if (options.timeout.count() <= 0 || options.timeout > kLongest) {
    throw InvalidArgument(fmt::format("the timeout is {} ms; give more than 0, and at most a year",
                                      options.timeout.count()));
  }
  static World world(kLaunch, options.timeout);
  return &world;
}

}  // namespace millrace
