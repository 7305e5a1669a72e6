#pragma once

#include "runtime/comm/serialize.h"
#include "runtime/engine/checkpoint_store.h"
#include "runtime/engine/job.h"
#include "runtime/engine/microbatch.h"
#include "runtime/util/safetensors.h"

// The messages on a pipeline's ControlChannel.

namespace millrace::commands {

// From rank 0's ControlClient to the ControlServer of each other rank.

/// Answered by Done.
struct TakeModel {
  /// Only those that the rank needs and does not have yet.
  TensorMap weights{};
  /// For each parameter.
  std::vector<bool> trainable{};
  /// As `Modes::flags` gives them.
  std::vector<bool> modes{};

  friend auto fields_of(TakeModel& self) {
    return std::tie(self.weights, self.trainable, self.modes);
  }
};

/// Not answered, but a last stage will send a ResultPart.
struct StartJob {
  JobInfo job{};
  // By micro-batch: those that this rank's stages take.
  std::map<int, Message> inputs{};
  std::map<int, Message> targets{};

  friend auto fields_of(StartJob& self) { return std::tie(self.job, self.inputs, self.targets); }
};

/// Answered by Settled.
struct Settle {
  bool gives_model_back = false;
  Stats counters{};

  friend auto fields_of(Settle& self) { return std::tie(self.gives_model_back, self.counters); }
};

/// Answered by a TensorMap.
struct CopyWeights {
  bool with_deferred = false;

  friend auto fields_of(CopyWeights& self) { return std::tie(self.with_deferred); }
};

/// Answered by RowsLoaded. The rank keeps the rows for the next job that is loaded locally.
struct LoadRows {
  RowRequest request{};

  friend auto fields_of(LoadRows& self) {
    return std::tie(self.request.batch, self.request.rows, self.request.microbatches);
  }
};

/// One step of moving tensors to or from a rank. StateAnswer says what comes back.
struct StateRequest {
  enum class Kind : std::uint8_t {
    list_deferred,
    make_deferred,
    /// The entries may be infinite.
    check_finite,
    describe,
    /// Into the file, if the rank sees it.
    write,
    /// From the file, if the rank sees one with those checksums.
    read,
    fetch,
    put,
    forget_optimizer,
  };

  Kind kind{};
  StatePart part{};
  std::string path{};
  /// Which tensors, and where they are in the file.
  std::vector<TensorEntry> entries{};
  TensorMap tensors{};
  /// Of rank 0's sources.
  std::uint32_t fingerprint = 0;

  friend auto fields_of(StateRequest& self) {
    return std::tie(self.kind, self.part, self.path, self.entries, self.tensors, self.fingerprint);
  }
};

/// What a method of Pipeline returns on the other ranks. Each method uses at most one field.
struct ReturnValue {
  std::optional<std::int64_t> index{};
  std::vector<double> losses{};
  std::optional<Checkpoint> checkpoint{};
};

/// Rank 0 has finished a method of Pipeline, and so the others return from it too.
struct Return {
  std::string method{};
  ReturnValue value{};
  std::exception_ptr failure{};

  friend auto fields_of(Return& self) {
    auto& [index, losses, checkpoint] = self.value;
    return std::tie(self.method, index, losses, checkpoint, self.failure);
  }
};

// From the other ranks to rank 0.

struct Done {};

struct StateAnswer {
  /// The tensors that it has, or has written with these checksums.
  std::vector<TensorEntry> entries{};
  /// Those that it needs, and has not got.
  std::vector<std::string> missing{};
  /// Those that are not finite.
  std::vector<std::string> not_finite{};
  TensorMap tensors{};

  friend auto fields_of(StateAnswer& self) {
    return std::tie(self.entries, self.missing, self.not_finite, self.tensors);
  }
};

struct RowsLoaded {
  std::map<int, double> weights{};
  std::exception_ptr failure{};

  friend auto fields_of(RowsLoaded& self) { return std::tie(self.weights, self.failure); }
};

struct Settled {
  Stats stats{};
  /// As `Trace::take_news` gives it, if there is a trace.
  std::string trace{};

  friend auto fields_of(Settled& self) { return std::tie(self.stats, self.trace); }
};

/// What one replica's OutputGatherer has made of a job.
struct ResultPart {
  std::int64_t job = 0;
  int replica = 0;
  Tensors tensors{};

  friend auto fields_of(ResultPart& self) { return std::tie(self.job, self.replica, self.tensors); }
};

/// The rank is in `Pipeline::follow`, and needs no more Return.
struct Following {};

}  // namespace millrace::commands
