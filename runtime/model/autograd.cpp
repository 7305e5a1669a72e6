#include "runtime/model/autograd.h"

#include <ATen/ops/ones_like.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <unordered_set>

namespace millrace {

namespace autograd = torch::autograd;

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

bool has_hooks(const at::Tensor& leaf) {
  return leaf.requires_grad() && !autograd::impl::hooks(leaf).empty();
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

Tensors unit_seeds(const Tensors& outputs) {
  Tensors seeds;
  for (const at::Tensor& output : outputs) {
    seeds.push_back(output.requires_grad() ? at::ones_like(output) : at::Tensor());
  }
  return seeds;
}

}  // namespace millrace
