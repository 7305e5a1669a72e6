#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/model/random.h"
#include "runtime/stage/chunk_state.h"

namespace millrace {

/// Consecutive layers of a chunk that share one autograd graph.
struct Segment {
  std::span<const Layer> layers;
  /// Its trainable parameters, as indices into the chunk's state.
  std::vector<int> parameters{};
};

/// One segment; or, for a split backward pass, one that ends at each layer with weights. The weight
/// half then starts from the gradient at that layer's output, and repeats nothing of the input
/// half.
std::vector<Segment> find_segments(std::span<const Layer> layers, const ChunkState& state,
                                   bool split_backward);

/// What one micro-batch's forward pass through a chunk leaves for its backward pass.
class Tape {
 public:
  /// Gets a segment's parameter indices, and their gradients.
  using Collect = c10::function_ref<void(std::span<const int>, Tensors)>;
  /// Gets the chunk's output, and gives what to differentiate.
  using Finish = c10::function_ref<Tensors(const Value&)>;

  /// Runs the layers. `key` is that of the first.
  Tape(std::span<const Segment> segments, const ChunkState& state, const Packed& input, RngKey key,
       Finish finish);

  /// Whether these could be the gradients of what `finish` gave.
  [[nodiscard]] bool fits(const Tensors& gradients) const;
  [[nodiscard]] const Tensors& outputs() const { return graphs_.back().outputs; }

  // `backward`, or else its two halves in turn, use the tape up, unless it is to be kept. The first
  // two return the gradients of the input. All throw LayerFailure.
  Tensors backward(Tensors gradients, Collect collect, bool keep = false);
  Tensors backward_input(Tensors gradients);
  void backward_weights(Collect collect);

  /// The leaves that the layers used, but whose gradients nobody will ask for.
  [[nodiscard]] Tensors stray_leaves() const;

 private:
  struct Part {
    Tensors inputs;
    Tensors outputs;
    /// Kept from the input half for the weight half.
    Tensors output_gradients{};
  };

  [[nodiscard]] Tensors weights_of(std::size_t segment) const;
  Tensors differentiate_graph(std::size_t segment, const Tensors& gradients, const Tensors& inputs,
                              bool keep_graph) const;

  std::span<const Segment> segments_;
  const ChunkState* state_;
  std::vector<Part> graphs_;
  /// Each layer, with the number of the first autograd node after it.
  std::vector<std::pair<const Layer*, std::int64_t>> node_ends_;
};

}  // namespace millrace
