#pragma once

#include <memory>
#include <span>
#include <vector>

#include "runtime/schedule/schedule.h"

namespace millrace {

/// One replica's part in a call: some consecutive micro-batches, which its round counts from 0.
struct ReplicaProgram {
  std::shared_ptr<const Round> round;
  int first = 0;
  int count = 0;
  /// This replica's history, up to and including the call.
  History history{};
};

/// An exchange, by the action of one of its ends, or a reduction, by that of the first replica.
struct Transfer {
  int replica = 0;
  int stage = 0;
  const Action* action = nullptr;
};

/// Everything that the workers of all replicas do for one call.
struct StepProgram {
  /// By replica.
  std::vector<ReplicaProgram> replica_programs;
  /// The order of the transfers, which only a pipeline across processes needs. They point into the
  /// rounds.
  std::vector<Transfer> transfers{};
};

inline bool is_transfer(const Action& action) {
  return action.op == Op::exchange || action.op == Op::reduce;
}

/// The stage at the other end.
int peer_of(const Topology& topology, const Action& exchange);

/// Leaves `transfers` empty. `previous` is the program of the latest call that was not an
/// inference, or null.
StepProgram step_program_of(const Schedule& schedule, const Topology& topology, const Call& call,
                            const StepProgram* previous);

/// The transfers, in an order that every stage's own agrees with, and about as they will come up.
/// If all threads that issue some keep to it, the earliest open one has all its ends waiting for
/// it, and so no link needs a buffer. The list ends early if the rounds deadlock.
std::vector<Transfer> order_transfers(const Topology& topology,
                                      std::span<const ReplicaProgram> replica_programs);

}  // namespace millrace
