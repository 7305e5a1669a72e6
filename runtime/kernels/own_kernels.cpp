#include "runtime/kernels/own_kernels.h"

#include <ATen/core/boxing/impl/boxing.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/convolution_backward_ops.h>
#include <ATen/ops/convolution_ops.h>
#include <ATen/ops/max_pool2d_with_indices_ops.h>
#include <ATen/ops/native_batch_norm_backward_ops.h>
#include <ATen/ops/native_batch_norm_ops.h>
#include <ATen/ops/native_group_norm_backward_ops.h>
#include <ATen/ops/threshold_backward_ops.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <utility>

#include "runtime/kernels/microkernels.h"
#include "runtime/kernels/operators.h"

namespace millrace {
namespace {

// Reserved for code outside libtorch. It comes after autograd and autocast, and is no back-end key.
constexpr c10::DispatchKey kKernelsKey = c10::DispatchKey::Fake;
constexpr c10::DispatchKeySet kBelowKernels(c10::DispatchKeySet::FULL_AFTER, kKernelsKey);

thread_local std::int64_t calls_taken = 0;
thread_local OperatorObserver* observer = nullptr;

void observe_or_pass_on(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                        torch::jit::Stack* stack) {
  if (OperatorObserver* const active = std::exchange(observer, nullptr)) {
    const auto restore = c10::make_scope_exit([active] { observer = active; });
    active->observe(op, *stack, [&] { op.redispatchBoxed(keys, stack); });
  } else {
    op.redispatchBoxed(keys & kBelowKernels, stack);
  }
}

/// Offers each call of `Operator` to `Kernel`, and passes on those that it declines.
template <class Operator, auto Kernel, class Schema = typename Operator::schema>
struct Offer;

template <class Operator, auto Kernel, class Result, class... Arguments>
struct Offer<Operator, Kernel, Result(Arguments...)> {
  static Result call(c10::DispatchKeySet keys, Arguments... arguments) {
    if (observer != nullptr) {
      static const c10::OperatorHandle op =
          c10::Dispatcher::singleton().findSchemaOrThrow(Operator::name, Operator::overload_name);
      return c10::impl::BoxedKernelWrapper<Result(Arguments...)>::call(
          c10::BoxedKernel::makeFromFunction<&observe_or_pass_on>(), op, keys,
          std::forward<Arguments>(arguments)...);
    }
    if (std::optional<Result> result = Kernel(arguments...)) {
      ++calls_taken;
      return *std::move(result);
    }
    return Operator::redispatch(keys & kBelowKernels, std::forward<Arguments>(arguments)...);
  }
};

template <class Operator, auto Kernel>
void offer(torch::Library& library) {
  library.impl(Operator::name, TORCH_FN((Offer<Operator, Kernel>::call)));
}

}  // namespace

// A key takes one fallback, and newer versions of libtorch give this key their own.
static const bool key_is_free =
    !c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(kKernelsKey);

// At load time: the dispatcher's tables must not change while other threads use them.
TORCH_LIBRARY_IMPL(_, Fake, library) {
  if (key_is_free) {
    library.fallback(torch::CppFunction::makeFromBoxedFunction<&observe_or_pass_on>());
  }
}
TORCH_LIBRARY_IMPL(aten, Fake, library) {
  if (!key_is_free) {
    return;
  }
  namespace ops = at::_ops;
  offer<ops::convolution, kernels::convolution>(library);
  offer<ops::convolution_backward, kernels::convolution_backward>(library);
  offer<ops::native_batch_norm, kernels::native_batch_norm>(library);
  offer<ops::native_batch_norm_backward, kernels::native_batch_norm_backward>(library);
  offer<ops::native_group_norm_backward, kernels::native_group_norm_backward>(library);
  offer<ops::max_pool2d_with_indices, kernels::max_pool2d_with_indices>(library);
  offer<ops::threshold_backward, kernels::threshold_backward>(library);
}

bool OwnKernels::available() { return kernels::has_microkernels() && key_is_free; }

OwnKernels::OwnKernels(bool enabled, bool even_if_slower)
    : intercept_(enabled && available() ? c10::DispatchKeySet(kKernelsKey) : c10::DispatchKeySet()),
      outer_even_if_slower_(std::exchange(kernels::even_if_slower, even_if_slower)) {}

OwnKernels::~OwnKernels() { kernels::even_if_slower = outer_even_if_slower_; }

std::int64_t OwnKernels::calls() { return calls_taken; }

void OperatorObserver::watch(c10::function_ref<void()> work) {
  const OwnKernels kernels(/*enabled=*/true, kernels::even_if_slower);
  const auto restore =
      c10::make_scope_exit([outer = std::exchange(observer, this)] { observer = outer; });
  work();
}

}  // namespace millrace
