#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>

#include "runtime/comm/world.h"
#include "runtime/engine/pipeline_spec.h"

namespace millrace {

/// One pipeline's packets between rank 0 and the others, and its first failure in any of them. A
/// packet's text is an object with a "kind". Any thread may call it.
class ControlChannel {
 public:
  using OnFailure = std::function<void(const std::exception_ptr&)>;
  /// Gives whether it has dealt with the packet. What it throws is the pipeline's failure.
  using OnPacket = std::function<bool(int rank, Packet&)>;

  /// Null in one process. All ranks call it at once.
  static std::unique_ptr<ControlChannel> open(const Options& options);

  explicit ControlChannel(World& world);
  ~ControlChannel();
  ControlChannel(const ControlChannel&) = delete;
  ControlChannel& operator=(const ControlChannel&) = delete;

  [[nodiscard]] World& world() const { return world_; }
  /// No other pipeline of the job has it.
  [[nodiscard]] std::string name() const { return "pipeline " + std::to_string(topic_); }

  // Until `end`, these are called on a line's thread, and must not wait.
  void pass_failures_to(OnFailure on_failure);
  void offer_packets_to(OnPacket on_packet);

  void send(int rank, Packet packet) { world_.send(rank, std::move(packet), topic_); }
  /// Throws the failure, if there is one. Gives nothing once rank 0 has ended the pipeline.
  std::optional<Packet> receive(int rank);
  /// Passes a failure on to all ranks, if it is the first.
  void report(const std::exception_ptr& failure);
  [[nodiscard]] bool has_ended() const;
  /// On rank 0, for all. Another rank that gets here first fails the pipeline.
  void end();

 private:
  void take(int rank, Packet packet);
  void fail(const std::exception_ptr& failure);

  World& world_;
  const World::Topic topic_;

  /// Held while one of them is called.
  std::mutex hooks_mutex_;
  OnFailure on_failure_;
  OnPacket on_packet_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::map<int, std::deque<Packet>> mail_;
  std::exception_ptr failure_;
  bool has_ended_ = false;
};

/// Across processes, all call it at once, and all throw if any one's arguments are refused or
/// differ from rank 0's.
PipelineSpec agreed_spec(ControlChannel* channel, std::vector<Layer> layers, const Plan& plan,
                         const Options& options, const Backend& backend);

}  // namespace millrace
