#include "runtime/util/interrupt.h"

#include <utility>

namespace millrace {
namespace {

thread_local InterruptScope* innermost_interrupt_scope = nullptr;

}  // namespace

InterruptScope::InterruptScope(std::function<bool()> is_requested)
    : is_requested_(std::move(is_requested)),
      outer_(std::exchange(innermost_interrupt_scope, this)) {}

InterruptScope::~InterruptScope() { innermost_interrupt_scope = outer_; }

bool InterruptScope::exists() { return innermost_interrupt_scope != nullptr; }

bool InterruptScope::is_requested() {
  InterruptScope* const scope = innermost_interrupt_scope;
  // It stays requested, so that the waits of the clean-up end too.
  return scope != nullptr &&
         (scope->was_requested_ = scope->was_requested_ || scope->is_requested_());
}

}  // namespace millrace
