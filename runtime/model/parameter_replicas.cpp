#include "runtime/model/parameter_replicas.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <algorithm>

namespace millrace {
namespace {

// Any key would do that libtorch leaves free and that comes before autograd, which has to see the
// replica as the leaf.
constexpr c10::DispatchKey kReplicasKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

thread_local std::span<const ParameterReplica> active;

void substitute(c10::IValue& argument) {
  if (argument.isTensor()) {
    const c10::TensorImpl* const key = argument.toTensor().unsafeGetTensorImpl();
    const auto found = std::ranges::lower_bound(active, key, {}, &ParameterReplica::key);
    if (found != active.end() && found->key() == key) {
      argument = found->replica;
    }
  } else if (argument.isTensorList()) {
    c10::List<at::Tensor> list;
    for (c10::IValue item : argument.toListRef()) {
      substitute(item);
      list.push_back(std::move(item).toTensor());
    }
    argument = std::move(list);
  }
}

void call_with_replicas(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  std::for_each(stack->end() - std::ssize(op.schema().arguments()), stack->end(), substitute);
  const c10::impl::ExcludeDispatchKeyGuard done(kReplicasKey);
  // Not a redispatch: the replica's device may call for another kernel.
  op.callBoxed(stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericMode, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&call_with_replicas>());
}

ReplicaScope::ReplicaScope(std::span<const ParameterReplica> replicas)
    : intercept_(replicas.empty() ? c10::DispatchKeySet() : c10::DispatchKeySet(kReplicasKey)) {
  active = replicas;
}

}  // namespace millrace
