#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <thread>

#include "runtime/comm/packet.h"
#include "runtime/util/channel.h"

namespace millrace {

/// Packets to and from one other process, in order. Sending never waits. Any thread may call it.
class PeerLink {
 public:
  /// Both functions are called on the link's own thread; `on_end` once, when the connection has
  /// closed.
  PeerLink(std::unique_ptr<ProcessGroup> group, std::function<void(Packet)> on_packet,
           std::function<void()> on_end);
  ~PeerLink();
  PeerLink(const PeerLink&) = delete;
  PeerLink& operator=(const PeerLink&) = delete;

  /// The tensors must be on the CPU, and stay as they are.
  void send(Packet packet) { outgoing_.push(std::move(packet)); }
  /// Whether anything has arrived since the last call, be it part of a packet.
  bool take_sign_of_life() { return heard_.exchange(false); }
  /// Drops what has not been sent.
  void close();

 private:
  std::unique_ptr<ProcessGroup> group_;
  Channel<Packet> outgoing_;
  std::atomic<bool> heard_ = true;
  std::jthread writer_;
  std::jthread reader_;
};

}  // namespace millrace
