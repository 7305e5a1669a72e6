#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>

#include "runtime/engine/blueprint.h"
#include "runtime/ranks/world.h"

namespace millrace {

/// One pipeline's letters between rank 0 and the others, and its first failure in any of them. A
/// letter's text is an object with a "kind". Any thread may call it.
class Liaison {
 public:
  using OnFailure = std::function<void(const std::exception_ptr&)>;
  /// Gives whether it has dealt with the letter. What it throws is the pipeline's failure.
  using OnLetter = std::function<bool(int rank, Letter&)>;

  /// Null in one process. All ranks call it at once.
  static std::unique_ptr<Liaison> open(const Options& options);

  explicit Liaison(World& world);
  ~Liaison();
  Liaison(const Liaison&) = delete;
  Liaison& operator=(const Liaison&) = delete;

  [[nodiscard]] World& world() const { return world_; }
  /// No other pipeline of the job has it.
  [[nodiscard]] std::string name() const { return "pipeline " + std::to_string(topic_); }

  // Until `end`, these are called on a line's thread, and must not wait.
  void pass_failures_to(OnFailure on_failure);
  void offer_letters_to(OnLetter on_letter);

  void send(int rank, Letter letter) { world_.send(rank, std::move(letter), topic_); }
  /// Throws the failure, if there is one. Gives nothing once rank 0 has ended the pipeline.
  std::optional<Letter> receive(int rank);
  /// Passes a failure on to all ranks, if it is the first.
  void report(const std::exception_ptr& failure);
  [[nodiscard]] bool has_ended() const;
  /// On rank 0, for all. Another rank that gets here first fails the pipeline.
  void end();

 private:
  void take(int rank, Letter letter);
  void fail(const std::exception_ptr& failure);

  World& world_;
  const World::Topic topic_;

  /// Held while one of them is called.
  std::mutex hooks_mutex_;
  OnFailure on_failure_;
  OnLetter on_letter_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::map<int, std::deque<Letter>> mail_;
  std::exception_ptr failure_;
  bool has_ended_ = false;
};

/// Across processes, all call it at once, and all throw if any one's arguments are refused or
/// differ from rank 0's.
Blueprint agreed_blueprint(Liaison* liaison, std::vector<Layer> layers, const Plan& plan,
                           const Options& options, const Backend& backend);

}  // namespace millrace
