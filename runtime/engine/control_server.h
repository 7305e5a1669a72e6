#pragma once

#include <mutex>
#include <string_view>

#include "runtime/comm/control_channel.h"
#include "runtime/engine/worker_group.h"

namespace millrace {

/// The inside of a Pipeline on another rank than 0. It has no will of its own: on the caller's
/// thread, it gives its worker group the orders that come from ControlClient.
class ControlServer {
 public:
  ControlServer(std::vector<Layer> layers, const Plan& plan, const Options& options,
                Backend& backend);
  /// Returns when rank 0's pipeline has ended too, or has failed.
  ~ControlServer();
  ControlServer(const ControlServer&) = delete;
  ControlServer& operator=(const ControlServer&) = delete;

  /// Until rank 0 has finished its next call. Gives that one's outcome or throws its failure, and
  /// fails the pipeline if it has another name.
  Json follow_until(std::string_view call);
  void follow_to_the_end();

  void throw_if_failed() const;
  /// Of the stages' times, only this process's.
  Stats stats();
  const Trace& trace();
  [[nodiscard]] const Plan& plan() const { return spec_.plan; }

 private:
  /// Nothing if the pipeline has ended first.
  std::optional<Json> obey_until_conclusion();
  void obey(const Packet& order);
  void take_net(const Packet& order);
  void start(const Packet& order);
  Packet settle(const Packet& order);
  [[noreturn]] void fail(const std::string& own_call, const std::string& leaders_call);

  const std::unique_ptr<ControlChannel> channel_;
  const PipelineSpec spec_;
  JobTracker tracker_;
  WorkerGroup worker_group_;
  std::mutex turn_;
};

}  // namespace millrace
