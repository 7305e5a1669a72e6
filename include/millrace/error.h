#pragma once

#include <cstdint>
#include <exception>
#include <stdexcept>
#include <string>
#include <utility>

namespace millrace {

/// The base of everything that the library throws on purpose.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An option, plan, model or batch was refused. The call changed nothing.
class InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// No cut keeps every stage within its memory. The message says by how much, and what would help.
class DoesNotFit : public InvalidArgument {
 public:
  using InvalidArgument::InvalidArgument;
};

/// A layer, the loss, the optimizer or a device failed inside a stage. The pipeline has stopped.
class StageError : public Error {
 public:
  StageError(const std::string& message, int stage, std::string layer,
             std::exception_ptr cause = nullptr)
      : Error(message), stage_(stage), layer_(std::move(layer)), cause_(std::move(cause)) {}

  [[nodiscard]] int stage() const { return stage_; }
  /// Empty when the failure was in no single layer.
  [[nodiscard]] const std::string& layer() const { return layer_; }
  /// The very exception that was thrown there; null if that was in another process.
  [[nodiscard]] const std::exception_ptr& cause() const { return cause_; }

 private:
  int stage_;
  std::string layer_;
  std::exception_ptr cause_;
};

/// A stage's device has run out of memory.
class OutOfMemory : public StageError {
 public:
  using StageError::StageError;
};

/// The training loss or its gradient was NaN or infinite. The pipeline has stopped.
class NonFiniteLoss : public Error {
 public:
  NonFiniteLoss(const std::string& message, std::int64_t step) : Error(message), step_(step) {}

  /// Counts training batches from 1, over the pipeline's whole life.
  [[nodiscard]] std::int64_t step() const { return step_; }

 private:
  std::int64_t step_;
};

/// A weight, a buffer or the optimizer's state is NaN or infinite, so nothing was saved.
class NonFiniteState : public Error {
 public:
  using Error::Error;
};

/// An InterruptScope has ended a wait.
class Interrupted : public Error {
 public:
  using Error::Error;
};

/// Another process of the job has ended, frozen or been cut off. Nothing across processes works
/// again.
class RankLost : public Error {
 public:
  RankLost(const std::string& message, int rank) : Error(message), rank_(rank) {}

  [[nodiscard]] int rank() const { return rank_; }

 private:
  int rank_;
};

}  // namespace millrace
