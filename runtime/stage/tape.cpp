#include "runtime/stage/tape.h"

#include <algorithm>

#include "runtime/model/run.h"
#include "runtime/util/errors.h"

namespace millrace {
namespace {

/// By autograd's count of in-place changes.
std::int64_t changes_to_overlapping(const Packed& packed) {
  std::int64_t changes = 0;
  for (const int index : packed.packing.overlapping) {
    changes += packed.tensors[index]._version();
  }
  return changes;
}

}  // namespace

std::vector<Segment> find_segments(std::span<const Layer> layers, const ChunkState& state,
                                   bool split_backward) {
  std::vector<Segment> segments;
  std::vector<int> parameters;
  std::size_t first = 0;
  for (std::size_t end = 1; end <= layers.size(); ++end) {
    for (const auto& [name, tensor] : layers[end - 1].parameters) {
      const int index = state.index_of(tensor);
      if (state.leaves()[index].defined() && std::ranges::count(parameters, index) == 0) {
        parameters.push_back(index);
      }
    }
    if (end == layers.size() || (split_backward && !parameters.empty())) {
      segments.push_back({layers.subspan(first, end - first), std::exchange(parameters, {})});
      first = end;
    }
  }
  return segments;
}

Tape::Tape(std::span<const Segment> segments, const ChunkState& state, const Packed& input,
           RngKey key, Finish finish)
    : segments_(segments), state_(&state) {
  Packed boundary = input;
  for (const Segment& segment : segments) {
    auto [value, leaves] = start_graph(boundary);
    const std::int64_t changes = changes_to_overlapping(boundary);
    for (const Layer& layer : segment.layers) {
      value = run_layer(layer, value, key);
      if (changes_to_overlapping(boundary) != changes) {
        throw LayerFailure(layer.name,
                           "it writes to one of several views of one memory, which are separate "
                           "tensors after the cut; clone that view, or cut elsewhere");
      }
      ++key.layer;
      node_ends_.emplace_back(&layer, node_numbers::next());
    }
    if (&segment == &segments.back()) {
      graphs_.push_back({std::move(leaves), finish(value)});
    } else {
      boundary = pack(value);
      graphs_.push_back({std::move(leaves), boundary.tensors});
    }
  }
}

bool Tape::fits(const Tensors& gradients) const {
  return std::ranges::equal(gradients, outputs(), [](const auto& gradient, const auto& output) {
    return !gradient.defined() || gradient.sizes() == output.sizes();
  });
}

Tensors Tape::backward(Tensors gradients, Collect collect, bool keep) {
  for (std::size_t segment = graphs_.size(); segment-- > 0;) {
    Tensors wanted = graphs_[segment].inputs;
    const auto inputs = std::ssize(wanted);
    std::ranges::move(weights_of(segment), std::back_inserter(wanted));
    gradients = differentiate_graph(segment, gradients, wanted, keep);

    Tensors of_weights(std::move_iterator(gradients.begin() + inputs),
                       std::move_iterator(gradients.end()));
    gradients.resize(inputs);
    collect(segments_[segment].parameters, std::move(of_weights));
  }
  return gradients;
}

Tensors Tape::backward_input(Tensors gradients) {
  for (std::size_t segment = graphs_.size(); segment-- > 0;) {
    Part& graph = graphs_[segment];
    const bool has_weight_half = !segments_[segment].parameters.empty();
    if (has_weight_half) {
      graph.output_gradients = gradients;
    }
    gradients = differentiate_graph(segment, gradients, graph.inputs, has_weight_half);
  }
  return gradients;
}

void Tape::backward_weights(Collect collect) {
  for (std::size_t segment = graphs_.size(); segment-- > 0; graphs_.pop_back()) {
    collect(segments_[segment].parameters,
            differentiate_graph(segment, graphs_[segment].output_gradients, weights_of(segment),
                                /*keep_graph=*/false));
  }
}

Tensors Tape::stray_leaves() const {
  Tensors strays;
  for (std::size_t segment = 0; segment < graphs_.size(); ++segment) {
    Tensors known = weights_of(segment);
    std::ranges::copy(graphs_[segment].inputs, std::back_inserter(known));
    for (const at::Tensor& leaf : leaves_of(graphs_[segment].outputs)) {
      if (std::ranges::none_of(known, [&](const at::Tensor& each) { return each.is_same(leaf); })) {
        strays.push_back(leaf);
      }
    }
  }
  return strays;
}

Tensors Tape::weights_of(std::size_t segment) const {
  Tensors weights;
  weights.reserve(segments_[segment].parameters.size());
  for (const int index : segments_[segment].parameters) {
    weights.push_back(state_->leaves()[index]);
  }
  return weights;
}

Tensors Tape::differentiate_graph(std::size_t segment, const Tensors& gradients,
                                  const Tensors& inputs, bool keep_graph) const {
  try {
    return differentiate(graphs_[segment].outputs, gradients, inputs, keep_graph);
  } catch (...) {
    for (const auto& [layer, end] : node_ends_) {
      if (node_numbers::last_run() < end) {
        throw LayerFailure(layer->name, message_of(std::current_exception()));
      }
    }
    throw;
  }
}

}  // namespace millrace
