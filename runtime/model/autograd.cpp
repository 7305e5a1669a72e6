#include "runtime/model/autograd.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/stack.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <cmath>
#include <unordered_set>

namespace millrace {

namespace autograd = torch::autograd;

Packed pack(const Value& value) {
  Packed packed{.packing = {.form = value.form()}};
  for (const at::Tensor& tensor : value.tensors()) {
    if (!tensor.defined()) {
      packed.packing.places.push_back(-1);
      continue;
    }
    const auto earlier = std::ranges::find_if(
        packed.tensors, [&](const auto& each) { return each.is_same(tensor); });
    packed.packing.places.push_back(static_cast<int>(earlier - packed.tensors.begin()));
    if (earlier == packed.tensors.end()) {
      packed.tensors.push_back(tensor);
      packed.packing.requires_grad.push_back(tensor.requires_grad());
    }
  }
  for (int i = 0; packed.tensors.size() > 1 && i < std::ssize(packed.tensors); ++i) {
    const at::Tensor& tensor = packed.tensors[i];
    if (std::ranges::any_of(packed.tensors, [&](const at::Tensor& other) {
          return !other.is_same(tensor) && other.has_storage() && tensor.has_storage() &&
                 other.is_alias_of(tensor) &&
                 at::get_overlap_status(other, tensor) != at::MemOverlapStatus::No;
        })) {
      packed.packing.overlapping.push_back(i);
    }
  }
  return packed;
}

Value unpack(const Packed& packed) {
  Tensors placed;
  placed.reserve(packed.packing.places.size());
  for (const int place : packed.packing.places) {
    placed.push_back(place < 0 ? at::Tensor() : packed.tensors[place]);
  }
  return {packed.packing.form, std::move(placed)};
}

Tensors detached(const Tensors& tensors) {
  Tensors result;
  result.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) {
    result.push_back(tensor.defined() ? tensor.tensor_data() : tensor);
  }
  return result;
}

Tensors cloned(const Tensors& tensors) {
  Tensors result = detached(tensors);
  for (at::Tensor& tensor : result) {
    tensor = tensor.defined() ? tensor.clone() : tensor;
  }
  return result;
}

AutogradInput start_graph(const Packed& packed) {
  const Tensors aliases = detached(packed.tensors);
  Tensors leaves(aliases.size());
  for (std::size_t i = 0; i < aliases.size(); ++i) {
    if (packed.packing.requires_grad[i]) {
      // Autograd forbids changing a leaf in place. The layers get an alias that is no leaf, and
      // whose gradient goes straight to one.
      leaves[i] = aliases[i].tensor_data().set_requires_grad(true);
      autograd::impl::set_gradient_edge(aliases[i], autograd::impl::gradient_edge(leaves[i]));
    }
  }
  return {unpack({packed.packing, aliases}), std::move(leaves)};
}

Tensors differentiate(const Tensors& outputs, const Tensors& output_gradients,
                      const Tensors& inputs, bool keep_graph) {
  Tensors roots;
  Tensors seeds;
  for (std::size_t i = 0; i < std::min(outputs.size(), output_gradients.size()); ++i) {
    if (output_gradients[i].defined() && outputs[i].requires_grad()) {
      roots.push_back(outputs[i]);
      seeds.push_back(output_gradients[i]);
    }
  }
  Tensors wanted;
  std::ranges::copy_if(inputs, std::back_inserter(wanted), &at::Tensor::defined);

  Tensors gradients(inputs.size());
  if (!roots.empty() && !wanted.empty()) {
    Tensors found = autograd::grad(roots, wanted, seeds, keep_graph, /*create_graph=*/false,
                                   /*allow_unused=*/true);
    auto next = found.begin();
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i].defined()) {
        gradients[i] = std::move(*next++);
      }
    }
  }
  return gradients;
}

Tensors leaves_of(const Tensors& outputs) {
  std::vector<autograd::Edge> open;
  for (const at::Tensor& output : outputs) {
    open.push_back(autograd::impl::gradient_edge(output));
  }
  std::unordered_set<const autograd::Node*> seen;
  Tensors leaves;
  while (!open.empty()) {
    const auto node = open.back().function;
    open.pop_back();
    if (!node || !seen.insert(node.get()).second) {
      continue;
    }
    if (const auto* accumulator = dynamic_cast<const autograd::AccumulateGrad*>(node.get())) {
      leaves.push_back(accumulator->variable);
    }
    open.insert(open.end(), node->next_edges().begin(), node->next_edges().end());
  }
  return leaves;
}

bool starts_finite(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cpu() || tensor.layout() != at::kStrided ||
      !tensor.is_non_overlapping_and_dense() || tensor._is_zerotensor()) {
    return true;
  }
  const auto are_finite = [count = std::min<std::int64_t>(tensor.numel(), 256)](const auto* first) {
    return std::count_if(first, first + count, [](auto each) { return std::isfinite(each); }) ==
           count;
  };
  if (tensor.scalar_type() == at::kFloat) {
    return are_finite(tensor.const_data_ptr<float>());
  }
  return tensor.scalar_type() != at::kDouble || are_finite(tensor.const_data_ptr<double>());
}

bool all_finite(std::span<const at::Tensor> tensors) {
  Tensors verdicts;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.defined() && tensor.is_floating_point()) {
      verdicts.push_back((tensor.is_sparse() ? tensor._values() : tensor).isfinite().all());
    }
  }
  return verdicts.empty() || at::stack(verdicts).all().item<bool>();
}

}  // namespace millrace
