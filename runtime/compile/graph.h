#pragma once

// A chunk's passes for one shape of input: a list of nodes that read and write views of buffers.
// Views take no node, and an operator that works in place writes the buffer that it reads.

#include <ATen/core/dispatch/Dispatcher.h>

#include <stdexcept>
#include <variant>
#include <vector>

#include "runtime/compile/view.h"
#include "runtime/kernels/microkernels.h"
#include "runtime/util/tensors.h"

namespace millrace::compile {

/// Says why the passes cannot be compiled.
struct Obstacle : std::runtime_error {
  using runtime_error::runtime_error;
};

/// All but a temporary are given from outside, each kind as a list.
enum class Role : std::uint8_t {
  temporary,
  input,
  parameter,
  /// One of the layers' buffers.
  state,
  constant,
  /// The gradient of one of the forward pass's results.
  seed,
  /// The sum of a parameter's gradients.
  gradient,
};

struct Buffer {
  Role role = Role::temporary;
  /// In the list of its role.
  int index = 0;
  Index bytes = 0;
};

// The operations. Their enums name the places among a node's inputs and outputs.

/// The outputs are the arguments that it writes, and then its new results.
struct LibtorchCall {
  /// An argument or a result and, if that is a list, an item in it.
  struct Slot {
    int index;
    int item = -1;
  };

  c10::OperatorHandle op;
  /// None in place of each tensor that is among the node's inputs.
  torch::jit::Stack arguments;
  std::vector<Slot> input_slots{};
  std::vector<Slot> result_slots{};
  bool draws = false;
};

/// Element by element. Both inputs have the output's sizes, and a formula of one has it twice.
struct Map {
  kernels::Formula formula;
};

/// Of a single whole number.
struct Increment {
  Index amount;
};

/// Over the pixels of each of some groups.
struct Sum {
  Index groups;
  kernels::Pixels pixels;
  double scale;
};

/// The inputs of a MatrixProduct and of a Convolution.
enum ProductInput : std::uint8_t { kFirst, kSecond, kProductBias, kAddend };

/// Of matrices, or of batches of them.
struct MatrixProduct {
  bool relu = false;
};

struct Convolution {
  kernels::Geometry geometry;
  kernels::Pass pass;
  bool relu = false;
};

/// From the images to their mean and inverse deviation. It also moves the running mean and
/// variance, which come after those among both the inputs and the outputs.
struct Statistics {
  kernels::Pixels pixels;
  double epsilon;
  double momentum;
};

/// From a variance.
struct InverseDeviation {
  double epsilon;
};

/// The inputs of Normalize and NormalizeBackward begin with these.
enum NormInput : std::uint8_t { kImages, kMean, kInverseDeviation, kWeight, kBias };

struct Normalize {
  static constexpr int kResidual = kBias + 1;

  kernels::Pixels pixels;
  kernels::Activation activation = kernels::Activation::none;
};

struct NormalizeBackward {
  enum Input : std::uint8_t { kGradient = kBias + 1, kActivated };
  enum Output : std::uint8_t { kOfImages, kOfWeight, kOfBias, kOfResidual };

  kernels::Pixels pixels;
  kernels::Activation activation = kernels::Activation::none;
};

/// From the images to the maxima and their indices.
struct MaxPool {
  kernels::Geometry geometry;
};

/// From the gradient and the indices.
struct MaxPoolBackward {
  kernels::Geometry geometry;
};

/// From the gradient and the indices.
struct EmbeddingBackward {
  Index padding_index;
};

/// Adds its input to the sum of a parameter's gradients.
struct Accumulate {};

/// The same for the product of its two inputs, by libtorch. The output is a matrix in that sum.
struct AccumulateProduct {};

/// Ends a pass, whose results are its inputs.
struct Return {};

/// What is left of a node that a rewrite has made needless.
struct Removed {};

using Operation =
    std::variant<Removed, LibtorchCall, Map, Increment, Sum, MatrixProduct, Convolution, Statistics,
                 InverseDeviation, Normalize, NormalizeBackward, MaxPool, MaxPoolBackward,
                 EmbeddingBackward, Accumulate, AccumulateProduct, Return>;

struct Node {
  Operation operation{};
  std::vector<View> inputs{};
  std::vector<View> outputs{};
  /// The layer's number in the model, or -1 in the backward pass.
  int layer = -1;

  template <class Kind>
  Kind* as() {
    return std::get_if<Kind>(&operation);
  }
  template <class Kind>
  [[nodiscard]] bool is() const {
    return std::holds_alternative<Kind>(operation);
  }

  /// Visits the views that are defined.
  void for_each_view(const auto& visit) {
    for (std::vector<View>* views : {&inputs, &outputs}) {
      for (View& view : *views) {
        if (view) {
          visit(view);
        }
      }
    }
  }
};

struct Graph {
  std::vector<Buffer> buffers;
  /// The forward pass, and then the backward pass if there is one. A split backward pass has a
  /// third Return, after the half for the weights.
  std::vector<Node> nodes;
  Tensors constants;
  /// For each result of the forward pass, the layout of its gradient. Undefined if it has none.
  std::vector<View> seeds;

  /// A new temporary with the layout of `dense`.
  View add_temporary(View dense);
  View add_constant(const at::Tensor& tensor);

  [[nodiscard]] Role role_of(const View& view) const { return buffers[view.buffer].role; }
  /// Whether the view has each byte of its buffer exactly once.
  [[nodiscard]] bool covers(const View& view) const;
  /// The position of the first Return.
  [[nodiscard]] int end_of_forward() const;

  /// From that node on, all views of one buffer become views of the other.
  void rename(int from, int to, int first_node);
};

/// The positions of the nodes that read and write each buffer, in order, and once for each view.
struct Uses {
  explicit Uses(const Graph& graph);

  /// Whether a node after `first`, up to and including `last`, writes to the view's buffer.
  [[nodiscard]] bool is_written_between(const View& view, int first, int last) const;

  std::vector<std::vector<int>> readers;
  std::vector<std::vector<int>> writers;
  std::vector<bool> is_returned;
};

}  // namespace millrace::compile
