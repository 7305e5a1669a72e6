#include "runtime/model/deferred.h"

#include <millrace/error.h>

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <unordered_set>

namespace millrace {

at::Tensor Deferred::make(bool may_be_absent) const {
  const c10::InferenceMode normal_tensors(false);
  const c10::NoGradGuard no_grad;
  at::Tensor made = source();
  if (!made.defined() && may_be_absent) {
    return made;
  }
  if (!made.defined() || made.sizes() != tensor.sizes()) {
    throw InvalidArgument(fmt::format("the source of '{}' must give a tensor of the shape {}", name,
                                      tensor.sizes().vec()));
  }
  return made.variable_data().to(at::kCPU, tensor.scalar_type()).contiguous();
}

std::vector<Deferred> deferred_in(std::span<const Layer> layers) {
  std::vector<Deferred> deferred;
  std::unordered_set<const void*> seen;
  for (const Layer& layer : layers) {
    for (const auto& [name, tensor] : layer.parameters) {
      const auto found = layer.sources.find(name);
      if (found != layer.sources.end() && found->second &&
          seen.insert(tensor.unsafeGetTensorImpl()).second) {
        deferred.push_back({name, tensor, found->second});
      }
    }
  }
  return deferred;
}

void make_placeholder(const at::Tensor& tensor) {
  tensor.set_data(placeholder(tensor.sizes(), tensor.scalar_type()));
}

}  // namespace millrace
