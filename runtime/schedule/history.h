#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/schedule/action.h"

namespace millrace {

/// One call of a pipeline's user.
struct Call {
  enum class Kind : std::uint8_t {
    train,
    infer,
    drain,
    unlabelled,  ///< the forward half of a training batch, as one micro-batch
    label,       ///< the other half
  };

  Kind kind{};
  int microbatches = 1;
  /// Leaves the other replicas idle.
  bool first_replica_only = false;
  /// The batch that a label is for.
  std::int64_t labelled = 0;

  auto operator<=>(const Call&) const = default;
};

/// One clock tick of an asynchronous schedule, by what enters the pipeline then. All replicas have
/// the same ticks, so one with fewer micro-batches than the others has an empty one.
struct Tick {
  std::int64_t batch = 0;
  int microbatch = 0;
  bool has_input = false;
  bool has_target = false;
  bool ends_batch = false;
};

/// What a schedule knows of one replica's training since the last drain.
class History {
 public:
  /// A call that trains, of whose micro-batches this replica gets `microbatches`.
  void add(const Topology& topology, const Call& call, int microbatches);

  [[nodiscard]] std::int64_t batches() const { return batches_; }
  /// The ticks of the first batch, or 1.
  [[nodiscard]] int first_microbatches() const { return first_microbatches_; }
  /// The batches that may yet get a label, oldest first.
  [[nodiscard]] const std::vector<std::int64_t>& unlabelled() const { return unlabelled_; }

  // Of the latest call.
  [[nodiscard]] std::int64_t batch() const { return recent_.back().batch; }
  [[nodiscard]] int microbatches() const { return microbatches_; }
  [[nodiscard]] std::int64_t first_tick() const { return first_tick_; }
  [[nodiscard]] std::int64_t end_tick() const { return end_tick_; }
  /// The unlabelled batch that had to make room.
  [[nodiscard]] std::optional<std::int64_t> expired() const { return expired_; }

  /// Empty before the first and from `end_tick` on. It reaches back as far as any delay does.
  [[nodiscard]] Tick at(std::int64_t tick) const;

 private:
  std::int64_t batches_ = 0;
  int first_microbatches_ = 1;
  std::vector<std::int64_t> unlabelled_;
  int microbatches_ = 0;
  std::int64_t first_tick_ = 0;
  std::int64_t end_tick_ = 0;
  std::optional<std::int64_t> expired_;
  /// Those before `end_tick_`.
  std::vector<Tick> recent_;
};

}  // namespace millrace
