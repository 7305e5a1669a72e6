#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "runtime/comm/route.h"
#include "runtime/model/autograd.h"
#include "runtime/schedule/step_program.h"

namespace millrace {

/// One push, label, evaluated batch, drain or capture of graphs. Every worker gets every job, in
/// the same order.
struct Job {
  enum class Kind : std::uint8_t {
    train,
    predict,
    evaluate,
    drain,
    /// Runs as an inference of one sample micro-batch a replica, for which each chunk makes its
    /// graphs.
    capture,
    /// The two halves of a training batch whose label comes late.
    unlabelled,
    label,
  };

  Kind kind{};
  Call call{};
  /// Counts from the last drain under an asynchronous schedule; 0 for a job that only evaluates.
  std::int64_t batch = 0;
  /// Follows from the calls so far.
  std::shared_ptr<const StepProgram> step_program;
  /// Counts the jobs.
  std::int64_t serial = 0;
  /// As in Result.
  std::int64_t index = 0;
  /// Both as in RngKey.
  std::uint64_t seed = 0;
  std::int64_t step = 0;
  /// Added to an action's batch, this gives the number that a trace shows.
  std::int64_t first_batch = 0;
  double lr = 0;
  bool has_loss = false;
  bool wants_result = false;
  bool wants_outputs = false;
  /// Each micro-batch's part in the loss. They add up to 1.
  std::vector<double> shares;
  /// What the caller has done to the weights, which the workers must wait for.
  std::vector<EventPtr> fence;
  /// The threads of this process, and on rank 0 the result, that have yet to finish.
  mutable std::atomic<int> unfinished = 0;

  [[nodiscard]] bool has_result() const { return kind != Kind::drain && kind != Kind::capture; }
  [[nodiscard]] bool updates() const { return kind == Kind::train || kind == Kind::label; }
  [[nodiscard]] bool evaluates() const {
    return kind == Kind::predict || kind == Kind::evaluate || (kind == Kind::capture && !has_loss);
  }
};

using JobPtr = std::shared_ptr<const Job>;

/// Why a batch is left out. Where both hold, the later one counts.
enum class Skip : std::uint8_t { no, bad_gradient, bad_loss };

/// What a MessageId stands for. Its tensors are detached; a gradient without any is "no gradient".
struct Message {
  Payload payload{};
  /// Of an activation or a target.
  Packing packing{};
  /// Of a gradient.
  Skip skip = Skip::no;
  /// As in TraceEntry.
  std::uint64_t arrow = 0;
  /// Of a gradient sum, by weight.
  std::vector<bool> has_gradient{};

  static Message of(const Packed& packed) { return {{detached(packed.tensors)}, packed.packing}; }
  [[nodiscard]] Packed packed() const { return {packing, payload.tensors}; }

  /// Of gradient sums: takes in what the host knows of another replica's.
  void add_marks_of(const Message& other) {
    skip = std::max(skip, other.skip);
    has_gradient.resize(other.has_gradient.size());
    for (std::size_t i = 0; i < has_gradient.size(); ++i) {
      has_gradient[i] = has_gradient[i] || other.has_gradient[i];
    }
  }
};

}  // namespace millrace
