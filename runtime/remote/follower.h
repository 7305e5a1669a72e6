#pragma once

#include <mutex>
#include <string_view>

#include "runtime/engine/crew.h"
#include "runtime/remote/liaison.h"

namespace millrace {

/// The inside of a Pipeline on another rank than 0. It has no will of its own: on the caller's
/// thread, it gives its crew the orders that come from Followers.
class Follower {
 public:
  Follower(std::vector<Layer> layers, const Plan& plan, const Options& options, Backend& backend);
  /// Returns when rank 0's pipeline has ended too, or has failed.
  ~Follower();
  Follower(const Follower&) = delete;
  Follower& operator=(const Follower&) = delete;

  /// Until rank 0 has finished its next call. Gives that one's outcome or throws its failure, and
  /// fails the pipeline if it has another name.
  Json follow_until(std::string_view call);
  void follow_to_the_end();

  void throw_if_failed() const;
  /// Of the stages' times, only this process's.
  Stats stats();
  const Trace& trace();
  [[nodiscard]] const Plan& plan() const { return blueprint_.plan; }

 private:
  /// Nothing if the pipeline has ended first.
  std::optional<Json> obey_until_conclusion();
  void obey(const Letter& order);
  void take_net(const Letter& order);
  void start(const Letter& order);
  Letter settle(const Letter& order);
  [[noreturn]] void fail(const std::string& own_call, const std::string& leaders_call);

  const std::unique_ptr<Liaison> liaison_;
  const Blueprint blueprint_;
  Ledger ledger_;
  Crew crew_;
  std::mutex turn_;
};

}  // namespace millrace
