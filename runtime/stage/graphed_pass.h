#pragma once

#include <memory>
#include <vector>

#include "runtime/device/backend.h"
#include "runtime/engine/output_gatherer.h"
#include "runtime/stage/tape.h"

namespace millrace {

/// A chunk's two passes as graphs, for one micro-batch under way. A graph knows only addresses, so
/// each micro-batch that is under way at once, and each version of the weights, needs its own.
/// Whatever goes in or out is copied: no other stream ever sees a graph's memory.
class GraphedPass {
 public:
  using Forward = c10::function_ref<Tape(const Packed& input, const Value& target, Outcome&)>;

  /// Captures `forward` on tensors like these, and with `trains` its backward pass. The weights
  /// that are bound now are known as `version`. The layers that draw have their `generators`.
  GraphedPass(Stream& stream, const void* version, const Packed& input, const Packed& target,
              GraphGenerators& generators, Forward forward, bool trains);

  [[nodiscard]] const void* version() const { return version_; }
  Outcome forward(const Packed& input, const Packed& target, bool wants_output);

  /// Whether these are gradients for just the outputs that the graph starts from.
  [[nodiscard]] bool starts_from(const Tensors& seeds) const;
  Tensors backward(const Tensors& seeds, Tape::Collect collect);
  /// It sees the activations of the latest replay, and must be kept.
  Tape& tape() { return *tape_; }
  /// The parameters that get a gradient.
  [[nodiscard]] const std::vector<int>& parameters() const { return parameters_; }

 private:
  void capture_backward(Stream& stream);

  const void* version_;
  Packed input_;
  Packed target_;
  Outcome outcome_;
  std::unique_ptr<Tape> tape_;
  Tensors seeds_;
  Tensors input_gradients_;
  std::vector<int> parameters_;
  Tensors weight_gradients_;
  std::unique_ptr<Graph> forward_;
  std::unique_ptr<Graph> backward_;
};

/// Whether a graph that was captured for the one takes the other.
bool is_like(const Packed& a, const Packed& b);

/// A gradient of ones for each output that needs one.
Tensors unit_seeds(const Tensors& outputs);

}  // namespace millrace
