#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "runtime/comm/control_channel.h"
#include "runtime/engine/commands.h"
#include "runtime/engine/worker_group.h"

namespace millrace {

/// One process's part in a StateTransfer.
commands::StateAnswer answer(const commands::StateRequest& request, const PipelineSpec& spec,
                             WorkerGroup& workers);

/// Moves a pipeline's tensors between the ranks and files, from rank 0 or the only process. A rank
/// that sees a file reads or writes its own tensors there. Anything else passes through rank 0 a
/// tensor at a time, so no process needs room for more than its own and one other.
///
/// All ranks must have settled.
class StateTransfer {
 public:
  /// `channel` is null in one process.
  StateTransfer(const PipelineSpec& spec, WorkerGroup& workers, ControlChannel* channel)
      : spec_(spec), workers_(workers), channel_(channel) {}

  /// Brings each deferred parameter into being where it belongs. One that exists already, from an
  /// earlier pipeline or from `load_weights`, goes there as it is.
  void place_deferred();
  /// Notes that the deferred parameters that rank 0 has are the same in the other ranks.
  void note_unchanged() { compare_deferred(/*sends=*/false); }
  /// Sends those that the user has changed or loaded since.
  void send_changed() { compare_deferred(/*sends=*/true); }
  /// Throws NonFiniteState. The buffers that are named may be infinite.
  void require_finite(StatePart part, const std::set<std::string>& may_be_infinite);
  /// Atomically. Throws Error.
  void write(StatePart part, const std::filesystem::path& path,
             std::map<std::string, std::string> metadata);
  /// Weights without a source go only to rank 0, which passes them on with the model.
  void read(StatePart part, const std::filesystem::path& path, SafetensorsReader& reader);

 private:
  using Request = commands::StateRequest;
  using Answer = commands::StateAnswer;

  [[nodiscard]] int ranks() const { return channel_ != nullptr ? channel_->world().size() : 1; }
  Answer ask(int rank, const Request& request);
  /// The ranks work at the same time.
  std::vector<Answer> ask_all(c10::function_ref<Request(int rank)> request_for);
  at::Tensor fetch(int rank, StatePart part, const std::string& name);
  void put(int rank, const std::string& name, const at::Tensor& tensor);
  void compare_deferred(bool sends);

  const PipelineSpec& spec_;
  WorkerGroup& workers_;
  ControlChannel* channel_;
  /// Of the deferred parameters that rank 0 shares with others.
  std::map<std::string, std::optional<std::uint32_t>> checksums_;
};

}  // namespace millrace
