#pragma once

#include <millrace/options.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>

#include "runtime/comm/gloo.h"
#include "runtime/comm/peer_link.h"
#include "runtime/comm/rank_info.h"
#include "runtime/comm/rendezvous.h"

namespace millrace {

/// The processes of a job. Rank 0 has a line to each other one, and heartbeats on those tell a
/// lost rank from an idle one. The first loss reaches everyone, as RankLost, and is for good.
///
/// Any thread may call it.
class World {
 public:
  /// Packets with a topic go to whoever listens to it, and are dropped if nobody does.
  using Topic = int;
  static constexpr Topic kNoTopic = 0;

  /// Its functions are called one at a time, on a line's thread, and must not wait or throw.
  struct Listener {
    std::function<void(int rank, Packet)> on_packet{};
    /// A rank was lost, or has left.
    std::function<void(std::exception_ptr)> on_failure{};
  };

  /// Returns when all ranks have come.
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

  // Between rank 0 and another. Sending never waits or throws.
  void send(int rank, Packet packet, Topic topic = kNoTopic);
  void broadcast(const Packet& packet, Topic topic = kNoTopic);
  /// The next one without a topic. Throws RankLost if there will be none.
  Packet receive(int rank);

  /// All ranks get the same one, if they ask in the same order.
  Topic new_topic();
  void listen(Topic topic, Listener listener);
  /// Returns when the listener is no longer being called.
  void stop_listening(Topic topic);

  // All of `ranks` make these calls, in the same order.
  [[nodiscard]] GroupOptions group_options(const std::string& name,
                                           const std::vector<int>& ranks) const {
    return rendezvous_.group_options(name, ranks);
  }
  std::unique_ptr<ProcessGroup> connect(const std::string& name, const std::vector<int>& ranks);
  /// Adds heartbeats between two ranks, whose link may fail while both still reach rank 0.
  void keep_in_touch(int peer);

  /// For a failure that leaves this rank out of step. Gives the loss that explains it, if one shows
  /// within a moment; otherwise this rank is the lost one.
  std::exception_ptr give_up(const std::exception_ptr& cause);
  /// Delivers what has been sent, and tells the others that this is no loss. No call may follow.
  void leave();

 private:
  struct Peer {
    std::deque<Packet> mail{};
    bool has_left = false;
    std::chrono::milliseconds silence{};
    std::unique_ptr<PeerLink> line{};
  };

  void share_rank_infos();
  void take(int rank, Packet packet);
  void take_farewell(int rank);
  void lose(int rank, std::string_view how);
  void fail(const std::exception_ptr& failure);
  void tell_listeners(const std::exception_ptr& failure);
  void beat();
  [[nodiscard]] std::exception_ptr departure_of(int rank) const;

  const Launch launch_;
  const std::chrono::milliseconds timeout_;
  const Rendezvous rendezvous_;
  const Gloo gloo_;

  /// Held while one is called.
  std::mutex listeners_mutex_;
  std::map<Topic, Listener> listeners_;

  /// Guards all below. The list of ranks never changes once the constructor has returned.
  mutable std::recursive_mutex mutex_;
  std::condition_variable_any changed_;
  RankInfos rank_infos_;
  Topic last_topic_ = kNoTopic;
  std::exception_ptr failure_;
  bool is_leaving_ = false;
  std::map<int, Peer> peers_;
  std::jthread heart_;
};

/// The job that this process is part of, joined at the first call; null if there is none, or the
/// options say `alone`. Throws InvalidArgument for the launcher's variables, or RankLost.
World* world_of(const Options& options);

}  // namespace millrace
