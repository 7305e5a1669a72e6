#pragma once

#include <millrace/options.h>

#include <chrono>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>

#include "runtime/comm/gloo.h"
#include "runtime/comm/peer_link.h"
#include "runtime/comm/rendezvous.h"
#include "runtime/device/backend.h"

namespace millrace {

/// What one process has to work with.
struct RankInfo {
  std::string host{};
  /// Equal for processes that may run on the same cores of their host.
  std::string cores{};
  int cpu_threads = 1;
  int gpus = 0;
  int pid = 0;
  std::string version{};

  [[nodiscard]] bool shares_cores_with(const RankInfo& other) const {
    return host == other.host && cores == other.cores;
  }

  friend auto fields_of(RankInfo& self) {
    return std::tie(self.host, self.cores, self.cpu_threads, self.gpus, self.pid, self.version);
  }
};

/// By rank.
using RankInfos = std::vector<RankInfo>;

/// The processes of a job. Rank 0 has a link to each other one, and heartbeats on those links tell
/// a lost rank from an idle one. The first loss reaches every rank as RankLost, and is final.
///
/// Any thread may call it. To send something, open a ControlChannel.
class World {
 public:
  /// Returns when all ranks have joined.
  World(const Launch& launch, std::chrono::milliseconds timeout);
  ~World();
  World(const World&) = delete;
  World& operator=(const World&) = delete;

  [[nodiscard]] int rank() const { return launch_.rank; }
  [[nodiscard]] int size() const { return launch_.size; }
  [[nodiscard]] bool leads() const { return rank() == 0; }
  [[nodiscard]] const RankInfos& rank_infos() const { return rank_infos_; }

  /// "rank 1 (on its host)".
  [[nodiscard]] std::string name_of(int rank) const;

  /// Null until a rank is lost.
  [[nodiscard]] std::exception_ptr failure() const;

  // All of `ranks` make these calls, in the same order.
  [[nodiscard]] GroupOptions group_options(const std::string& name,
                                           const std::vector<int>& ranks) const {
    return rendezvous_.group_options(name, ranks);
  }
  std::unique_ptr<ProcessGroup> connect(const std::string& name, const std::vector<int>& ranks);
  /// Adds heartbeats between two ranks, whose link may fail while both still reach rank 0.
  void watch(int peer);

  /// Ends the job, after a failure that leaves this rank out of step. If the loss of another rank
  /// shows within a moment and so explains it, this returns that loss; otherwise its own.
  std::exception_ptr give_up(const std::exception_ptr& cause);

  /// Delivers what has been sent, and tells the others that this is no loss. No call may follow.
  void leave();

 private:
  friend class ControlChannel;

  /// The number of a ControlChannel. All ranks count alike, since they open theirs in one order.
  using Topic = int;

  /// Its functions are called one at a time, on a link's thread, and must not wait or throw.
  struct Listener {
    std::function<void(int rank, Packet)> on_packet{};
    /// A rank was lost, or has left.
    std::function<void(std::exception_ptr)> on_failure{};
  };

  struct Peer {
    bool has_left = false;
    std::chrono::milliseconds silence{};
    std::unique_ptr<PeerLink> link{};
  };

  /// Sets `topic` to the next one, and then gives the listener what has come for that so far.
  void listen(Topic& topic, const Listener& listener);
  /// Returns when the listener is no longer being called. Later packets are dropped.
  void stop_listening(Topic topic);
  /// Between rank 0 and another. Never waits or throws.
  void send(int rank, Packet packet, Topic topic);

  void share_rank_infos();
  void take(int rank, Packet packet);
  void take_farewell(int rank);
  void lose(int rank, std::string_view how);
  void fail(const std::exception_ptr& failure);
  void tell_listeners(const std::exception_ptr& failure);
  void beat();

  const Launch launch_;
  const std::chrono::milliseconds timeout_;
  const Rendezvous rendezvous_;
  const Gloo gloo_;

  /// Guards the next four, and is held while a listener is called.
  std::mutex listeners_mutex_;
  std::map<Topic, Listener> listeners_;
  Topic last_topic_ = 0;
  /// Packets for topics that this rank has yet to open, with their senders.
  std::map<Topic, std::vector<std::pair<int, Packet>>> early_packets_;
  /// The first thing that listeners were told of, which later ones must hear too.
  std::exception_ptr first_bad_news_;

  /// Guards all below. The rank infos never change once the constructor has returned.
  mutable std::recursive_mutex mutex_;
  std::condition_variable_any changed_;
  RankInfos rank_infos_;
  std::exception_ptr failure_;
  bool is_leaving_ = false;
  std::map<int, Peer> peers_;
  std::jthread heart_;
};

/// The job that this process is part of, joined at the first call; null if there is none, or the
/// options say `alone`. Throws InvalidArgument for the launcher's variables, or RankLost.
///
/// Only the public API's functions and the programs' `main` call it. They pass the result down.
World* world_of(const Options& options);

/// The devices and the processes to run on.
struct Cluster {
  // NOLINTNEXTLINE(google-explicit-constructor): a back end alone is a cluster of one process.
  Cluster(Backend& its_backend, World* its_world = nullptr)
      : backend(its_backend), world(its_world) {}

  Backend& backend;
  /// Null for one process.
  World* world;
};

}  // namespace millrace
