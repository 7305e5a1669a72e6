#pragma once

#include <ATen/core/stack.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace c10 {
class OperatorHandle;
}

namespace millrace {

/// While this lives, and if `enabled`, the calling thread runs convolutions, batch norm and max
/// pooling of channels-last float32 images on millrace's CPU kernels. So does a backward pass that
/// it starts. Every other operation, and every other thread, gets libtorch's. A guard that is
/// not enabled does not suspend an outer one.
class OwnKernels {
 public:
  /// Convolutions that libtorch does faster are left to it, unless a test asks otherwise.
  explicit OwnKernels(bool enabled, bool even_if_slower = false);
  ~OwnKernels();
  OwnKernels(const OwnKernels&) = delete;
  OwnKernels& operator=(const OwnKernels&) = delete;

  /// Whether this CPU and this libtorch allow the kernels. If not, the guard does nothing.
  static bool available();
  /// How many operations the kernels have run for this thread.
  static std::int64_t calls();

 private:
  c10::impl::IncludeDispatchKeyGuard intercept_;
  bool outer_even_if_slower_;
};

/// Sees operators where OwnKernels does: below autograd and autocast, and after composite ones have
/// been taken apart. It needs `OwnKernels::available()`.
class OperatorObserver {
 public:
  virtual ~OperatorObserver() = default;

  /// Calls `work`, and `observe` for each operator that this thread runs meanwhile.
  void watch(c10::function_ref<void()> work);

  /// `run` replaces the arguments at the end of the stack with the results. What it calls in turn
  /// is not observed.
  virtual void observe(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                       c10::function_ref<void()> run) = 0;
};

}  // namespace millrace
