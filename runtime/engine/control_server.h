#pragma once

#include <mutex>

#include "runtime/engine/commands.h"
#include "runtime/engine/worker_group.h"

namespace millrace {

/// The inside of a Pipeline on every rank but 0. It decides nothing: on the caller's thread, it
/// carries out the commands of rank 0's ControlClient.
class ControlServer {
 public:
  /// The cluster must have a world.
  ControlServer(std::vector<Layer> layers, const Plan& plan, const Options& options,
                const Cluster& cluster);
  /// Returns when rank 0's pipeline has ended too, or has failed.
  ~ControlServer();
  ControlServer(const ControlServer&) = delete;
  ControlServer& operator=(const ControlServer&) = delete;

  /// Serves until rank 0 has finished its next method, and returns or throws what that did. Fails
  /// the pipeline if it was another method than this one.
  commands::ReturnValue serve(const std::string& method);

  /// Serves until rank 0 destroys its pipeline.
  void serve_to_the_end();

  void throw_if_failed() const;
  /// Has the times of this process's stages only.
  Stats stats();
  const Trace& trace() { return require_trace(workers_.trace()); }
  [[nodiscard]] const Plan& plan() const { return spec_.plan; }

 private:
  /// Gives a Return from "~Pipeline" once the channel is closed.
  commands::Return serve_until_return();
  void require_same_method(const std::string& own, const std::string& leaders);

  void run(const commands::TakeModel& command);
  void run(const commands::StartJob& command);
  void run(const commands::Settle& command);
  void run(const commands::CopyWeights& command);
  void run(const commands::LoadRows& command);
  void run(const commands::StateRequest& command);

  ControlChannel channel_;
  const PipelineSpec spec_;
  JobTracker tracker_;
  WorkerGroup workers_;
  LoadedRows loaded_;
  std::mutex turn_;
};

}  // namespace millrace
