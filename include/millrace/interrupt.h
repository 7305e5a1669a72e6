#pragma once

#include <functional>

namespace millrace {

/// While it lives, a call of this thread that has to wait asks `is_requested` every few hundredths
/// of a second. Once that returns true, the call throws Interrupted.
///
/// In one process, the pipeline stays usable: an interrupted push has not been made, and the next
/// call finishes an interrupted drain. An interrupted wait for another rank fails the pipeline.
class InterruptScope {
 public:
  explicit InterruptScope(std::function<bool()> is_requested);
  ~InterruptScope();
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;

  /// Asks this thread's scope, if it has one.
  static bool is_requested();
  static bool exists();

 private:
  std::function<bool()> is_requested_;
  bool was_requested_ = false;
  InterruptScope* outer_;
};

}  // namespace millrace
