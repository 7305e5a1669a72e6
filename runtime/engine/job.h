#pragma once

#include <millrace/optimizer.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "runtime/comm/message.h"
#include "runtime/schedule/step_program.h"

namespace millrace {

/// The part of a Job that is the same in every process.
struct JobInfo {
  enum class Kind : std::uint8_t {
    train,
    predict,
    evaluate,
    drain,
    /// Sends one sample micro-batch a replica through the stages as an inference would, so that
    /// each chunk's executor can record its passes.
    capture,
    // The two halves of a training batch whose label comes late.
    unlabelled,
    label,
  };

  Kind kind{};
  /// What the schedule gets to know.
  Call call{};
  /// Counts from the last drain under an asynchronous schedule; 0 for a job that only evaluates.
  std::int64_t batch = 0;
  /// Counts all jobs.
  std::int64_t serial = 0;
  /// `Result::index`.
  std::int64_t index = 0;
  // See RngKey.
  std::uint64_t seed = 0;
  std::int64_t step = 0;
  /// Added to an action's batch, this gives the number that a trace shows.
  std::int64_t first_batch = 0;
  /// With groups, the factor on their rates.
  double lr = 0;
  std::vector<Optimizer> groups{};
  bool has_loss = false;
  bool wants_result = false;
  bool wants_outputs = false;
  /// Whether each process has its own rows, from `Options::load_rows`.
  bool is_loaded_locally = false;
  /// Each micro-batch's share of the loss. They add up to 1.
  std::vector<double> shares{};

  [[nodiscard]] bool has_result() const { return kind != Kind::drain && kind != Kind::capture; }
  [[nodiscard]] bool updates() const { return kind == Kind::train || kind == Kind::label; }
  [[nodiscard]] bool evaluates() const {
    return kind == Kind::predict || kind == Kind::evaluate || (kind == Kind::capture && !has_loss);
  }

  friend auto fields_of(JobInfo& job) {
    auto& [call_kind, microbatches, first_replica_only, labelled] = job.call;
    return std::tie(job.kind, call_kind, microbatches, first_replica_only, labelled, job.batch,
                    job.serial, job.index, job.seed, job.step, job.first_batch, job.lr, job.groups,
                    job.has_loss, job.wants_result, job.wants_outputs, job.is_loaded_locally,
                    job.shares);
  }
};

/// One push, label, evaluated batch, drain or capture of graphs. Every worker gets every job, in
/// the same order.
struct Job : JobInfo {
  explicit Job(const JobInfo& info = {}) : JobInfo(info) {}

  /// Each process works it out from the calls so far.
  std::shared_ptr<const StepProgram> step_program;
  /// Events after the caller's changes to the weights, which the workers must wait for.
  std::vector<EventPtr> fence;
  /// How many threads of this process have yet to finish the job. On rank 0 its result counts too.
  mutable std::atomic<int> unfinished = 0;
};

using JobPtr = std::shared_ptr<const Job>;

}  // namespace millrace
