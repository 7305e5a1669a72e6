#pragma once

#include <vector>

#include "runtime/stage/chunk_state.h"
#include "runtime/stage/executor.h"

namespace millrace {

/// Consecutive layers of a chunk that share one autograd graph.
struct Segment {
  std::span<const Layer> layers;
  /// Its trainable parameters, as indices into the ChunkState.
  std::vector<int> parameters{};
};

/// The autograd graphs of one forward pass, one for each segment.
class Tape final : public Activations {
 public:
  Tape(std::span<const Segment> segments, const ChunkState& state, WeightStash& stash,
       const Tensors* weights)
      : segments_(segments), state_(state), stash_(stash), weights_(weights) {}

  /// Runs the layers. `key` is that of the first.
  Value run(const Packed& input, RngKey key);

  /// After `run`: says what the backward pass starts from.
  void end_at(Tensors outputs) { graphs_.back().outputs = std::move(outputs); }

  /// Lets `backward` run again and again.
  void retain_graph() { retains_graph_ = true; }

  [[nodiscard]] const Tensors& outputs() const override { return graphs_.back().outputs; }
  Tensors backward(Tensors gradients, Collect collect) override;
  Tensors backward_input(Tensors gradients) override;
  void backward_weights(Collect collect) override;
  [[nodiscard]] Tensors stray_leaves() const override;

 private:
  struct SegmentGraph {
    Tensors inputs;
    Tensors outputs{};
    /// Kept from the input half of a backward pass for the weight half.
    Tensors output_gradients{};
  };

  [[nodiscard]] Tensors weights_of(std::size_t segment) const;
  Tensors differentiate_graph(std::size_t segment, const Tensors& gradients, const Tensors& inputs,
                              bool keep_graph);

  std::span<const Segment> segments_;
  const ChunkState& state_;
  WeightStash& stash_;
  /// Not a Version: the stash reuses one that no micro-batch holds, while a CUDA graph's tape
  /// lasts.
  const Tensors* weights_;
  bool retains_graph_ = false;
  std::vector<SegmentGraph> graphs_;
  /// Each layer, with the number of the first autograd node after it.
  std::vector<std::pair<const Layer*, std::int64_t>> node_ends_;
};

/// Runs the layers one operator at a time, under autograd.
class EagerExecutor final : public StageExecutor {
 public:
  EagerExecutor(const ChunkSpec& spec, const ChunkState& state, WeightStash& stash)
      : spec_(spec), state_(state), stash_(stash) {}

  void attach() override;
  /// The activations are a Tape.
  ForwardPass forward(const Microbatch& microbatch) override;
  /// The same without the layers, for an output that they have given in another executor.
  ForwardPass score(const Packed& output, const Microbatch& microbatch);

 private:
  ForwardPass run(std::span<const Segment> segments, const Packed& input,
                  const Microbatch& microbatch);

  const ChunkSpec& spec_;
  const ChunkState& state_;
  WeightStash& stash_;
  /// Usually one. For a split backward pass, one ends at each layer with weights. The weight half
  /// then starts from the gradient at that layer's output, and repeats nothing of the input half.
  std::vector<Segment> segments_;
  /// It has no layers, but a loss may use any of their parameters.
  Segment loss_alone_;
};

/// Sets the loss and the metric of `pass`, from its output.
void compute_loss(const ChunkSpec& spec, const Microbatch& microbatch, ForwardPass& pass);

}  // namespace millrace
