#include "runtime/stage/eager_executor.h"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "runtime/model/autograd.h"
#include "runtime/model/run.h"
#include "runtime/util/errors.h"

namespace millrace {
namespace {

/// Autograd's count of in-place changes, over the tensors that may overlap.
std::int64_t changes_to_overlapping(const Packed& packed) {
  std::int64_t changes = 0;
  for (const int index : packed.packing.overlapping) {
    changes += packed.tensors[index]._version();
  }
  return changes;
}

}  // namespace

void EagerExecutor::attach() {
  const bool splits_backward = spec_.schedule->splits_backward && spec_.options.loss;
  const std::span<const Layer> layers = spec_.layers();
  segments_.clear();
  std::vector<int> parameters;
  // A backward pass holds a segment's gradients until it ends, beside the sum of the earlier ones.
  constexpr std::size_t kLargestSegment = 128 << 20;
  std::size_t bytes = 0;
  std::size_t first = 0;
  for (std::size_t end = 1; end <= layers.size(); ++end) {
    for (const auto& [name, tensor] : layers[end - 1].parameters) {
      const int index = state_.index_of(tensor);
      if (state_.leaves()[index].defined() && std::ranges::count(parameters, index) == 0) {
        parameters.push_back(index);
        bytes += tensor.nbytes();
      }
    }
    if (end == layers.size() || (splits_backward && !parameters.empty()) ||
        bytes > kLargestSegment) {
      segments_.push_back({layers.subspan(first, end - first), std::exchange(parameters, {})});
      first = end;
      bytes = 0;
    }
  }
  loss_alone_.parameters.clear();
  for (int index = 0; index < std::ssize(state_.leaves()); ++index) {
    if (state_.leaves()[index].defined()) {
      loss_alone_.parameters.push_back(index);
    }
  }
}

ForwardPass EagerExecutor::forward(const Microbatch& microbatch) {
  return run(segments_, microbatch.input, microbatch);
}

ForwardPass EagerExecutor::score(const Packed& output, const Microbatch& microbatch) {
  return run({&loss_alone_, 1}, output, microbatch);
}

ForwardPass EagerExecutor::run(std::span<const Segment> segments, const Packed& input,
                               const Microbatch& microbatch) {
  const c10::AutoGradMode grad_mode(microbatch.trains);
  stash_.bind(microbatch.weights.get());
  const Autocast autocast(spec_.memory.type(), spec_.options.autocast_bfloat16);
  const ReplicaScope replicas(state_.replicas());

  const auto tape = std::make_shared<Tape>(segments, state_, stash_, microbatch.weights.get());
  RngKey key = microbatch.rng;
  key.layer = spec_.first_layer;
  ForwardPass pass{.output = pack(tape->run(input, key)), .activations = tape};
  for (at::Tensor& tensor : pass.output.tensors) {
    // Such as a positional embedding: its reader must not see this stage's next update.
    if (state_.shares_memory_with(tensor)) {
      tensor = tensor.clone();
    }
  }
  if (microbatch.has_loss) {
    compute_loss(spec_, microbatch, pass);
  }
  tape->end_at(microbatch.has_loss ? Tensors{pass.loss} : pass.output.tensors);
  stash_.keep_layers_changes();
  return pass;
}

void compute_loss(const ChunkSpec& spec, const Microbatch& microbatch, ForwardPass& pass) {
  const Value output = unpack(pass.output);
  const Value target = unpack(microbatch.target);
  if (microbatch.before_loss) {
    microbatch.before_loss(output, target);
  }
  RngKey key = microbatch.rng;
  key.layer = static_cast<int>(spec.model.size());
  pass.loss = run_loss(spec.options.loss, output, target, key);
  if (microbatch.has_metric && spec.options.metric) {
    pass.metric = run_metric(spec.options.metric, output, target);
  }
}

Value Tape::run(const Packed& input, RngKey key) {
  Packed boundary = input;
  Value value;
  for (const Segment& segment : segments_) {
    if (!graphs_.empty()) {
      boundary = pack(value);
      end_at(boundary.tensors);
    }
    AutogradInput start = start_graph(boundary);
    value = std::move(start.value);
    graphs_.push_back({std::move(start.leaves)});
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
  }
  return value;
}

Tensors Tape::backward(Tensors gradients, Collect collect) {
  for (std::size_t segment = graphs_.size(); segment-- > 0;) {
    Tensors wanted = graphs_[segment].inputs;
    const auto inputs = std::ssize(wanted);
    std::ranges::move(weights_of(segment), std::back_inserter(wanted));
    gradients = differentiate_graph(segment, gradients, wanted, retains_graph_);
    Tensors of_weights(std::move_iterator(gradients.begin() + inputs),
                       std::move_iterator(gradients.end()));
    gradients.resize(inputs);
    collect(segments_[segment].parameters, std::move(of_weights));
  }
  return gradients;
}

Tensors Tape::backward_input(Tensors gradients) {
  for (std::size_t segment = graphs_.size(); segment-- > 0;) {
    SegmentGraph& graph = graphs_[segment];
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
    weights.push_back(state_.leaves()[index]);
  }
  return weights;
}

Tensors Tape::differentiate_graph(std::size_t segment, const Tensors& gradients,
                                  const Tensors& inputs, bool keep_graph) {
  stash_.bind(weights_);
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
