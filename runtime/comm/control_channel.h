#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <typeinfo>
#include <variant>

#include "runtime/comm/serialize.h"
#include "runtime/comm/world.h"

namespace millrace {

/// Carries typed messages between rank 0 and each other rank, in order. Every decision between
/// ranks goes over one: a pipeline, a planning and a program each open their own, on all ranks and
/// in the same order. A message is any value that serialize.h takes, and is known by its C++ type.
///
/// The first failure on any rank, or the loss of a rank, fails the channel on all of them. Any
/// thread may call it.
class ControlChannel {
 public:
  /// Rank 0's last message.
  struct Closed {};
  using OnFailure = std::function<void(const std::exception_ptr&)>;

  explicit ControlChannel(World& world);
  ~ControlChannel();
  ControlChannel(const ControlChannel&) = delete;
  ControlChannel& operator=(const ControlChannel&) = delete;

  [[nodiscard]] World& world() const { return world_; }
  /// No other channel of the job has this name.
  [[nodiscard]] std::string name() const { return "channel " + std::to_string(topic_); }

  /// Never waits. The message's tensors must be on the CPU, and must not change afterwards.
  template <class Message>
  void send(int rank, const Message& message) {
    Packet packet = serialize(message);
    packet.header = Json::array({typeid(Message).name(), std::move(packet.header)});
    world_.send(rank, std::move(packet), topic_);
  }

  /// From rank 0 to all others.
  template <class Message>
  void broadcast(const Message& message) {
    // A rank may leave as soon as it has the message. That news must not overtake it for the
    // others.
    const std::lock_guard lock(mutex_);
    send_to_all(message);
  }

  /// Waits for that rank's next message. Throws the channel's failure if none is left, or Error if
  /// the message has none of these types.
  template <class... Messages>
  std::variant<Messages...> receive_any(int rank) {
    const auto [type, packet] = next_from(rank);
    std::optional<std::variant<Messages...>> message;
    ((type == typeid(Messages).name() && (message = deserialize<Messages>(packet))) || ...);
    if (!message) {
      throw Error(world_.name_of(std::max(rank, world_.rank())) +
                  " is in another call than rank 0");
    }
    return std::move(*message);
  }

  template <class Message>
  Message receive(int rank) {
    return std::get<Message>(receive_any<Message>(rank));
  }

  /// All ranks call it. Rank 0 gets every rank's message, and the others get none.
  template <class Message>
  std::vector<Message> gather(const Message& own) {
    if (!world_.leads()) {
      send(0, own);
      return {};
    }
    std::vector<Message> all{own};
    for (int rank = 1; rank < world_.size(); ++rank) {
      all.push_back(receive<Message>(rank));
    }
    return all;
  }

  /// All ranks call it, and get rank 0's message.
  template <class Message>
  Message share(const Message& own) {
    if (!world_.leads()) {
      return receive<Message>(0);
    }
    broadcast(own);
    return own;
  }

  // Until `close`, these handlers are called on a link's thread, and must not wait.

  /// Messages of this type no longer wait for `receive`. If the handler throws, the channel fails.
  template <class Message>
  void on(std::function<void(int rank, Message)> handler) {
    const std::lock_guard lock(handlers_mutex_);
    handlers_[typeid(Message).name()] = [handler = std::move(handler)](int rank,
                                                                       const Packet& got) {
      handler(rank, deserialize<Message>(got));
    };
  }

  /// The handler hears of other ranks' failures, and of rank 0's `close`.
  void on_failure(OnFailure handler);

  /// Fails the channel on all ranks, unless it has failed or been closed already.
  void fail(const std::exception_ptr& failure);
  void throw_if_failed() const;

  /// Removes the handlers. On rank 0 it also closes the channel for all.
  void close();
  /// Whether rank 0 has closed it, even if messages from before are still to be received.
  [[nodiscard]] bool is_closed() const;

 private:
  struct Received {
    std::string type;
    Packet packet;
  };

  template <class Message>
  void send_to_all(const Message& message) {
    for (int rank = 1; rank < world_.size(); ++rank) {
      send(rank, message);
    }
  }

  Received next_from(int rank);
  void take(int rank, Packet packet);
  void take_failure(const std::exception_ptr& failure);

  World& world_;
  World::Topic topic_ = 0;

  /// Held while a handler is called.
  std::mutex handlers_mutex_;
  OnFailure on_failure_;
  std::map<std::string, std::function<void(int, const Packet&)>> handlers_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  /// By sender.
  std::map<int, std::deque<Received>> received_;
  std::exception_ptr failure_;
  bool is_closed_ = false;
};

/// For `std::visit` on the result of `receive_any`.
template <class... Handlers>
struct Overloaded : Handlers... {
  using Handlers::operator()...;
};
template <class... Handlers>
Overloaded(Handlers...) -> Overloaded<Handlers...>;

}  // namespace millrace
