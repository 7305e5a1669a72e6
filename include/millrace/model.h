#pragma once

#include <millrace/value.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

namespace torch::nn {
class Sequential;
}

namespace millrace {

/// Gives a new CPU tensor with the same numbers at each call and in each process. In another rank
/// than 0 it may give an undefined one, and rank 0 then sends its own.
using TensorSource = std::function<at::Tensor()>;

/// A tensor with that shape and dtype that takes no memory, and is NaN throughout.
at::Tensor placeholder(at::IntArrayRef shape, at::ScalarType dtype = at::kFloat);
bool is_placeholder(const at::Tensor& tensor);

struct NamedTensor {
  /// As in `state_dict()`: "blocks.0.weight". No other tensor of the model has this name.
  std::string name;
  at::Tensor tensor;
};

/// Whether a part of a layer is in training or in evaluation mode. A pipeline switches it to
/// evaluation for predictions, and afterwards back to what it was.
class TrainingMode {
 public:
  virtual ~TrainingMode() = default;

  [[nodiscard]] virtual bool is_training() const { return is_training_; }
  virtual void train(bool on) { is_training_ = on; }

 private:
  bool is_training_ = true;
};

/// The smallest part of a model: a cut may fall between any two layers, but never inside one.
struct Layer {
  std::string name;
  /// Runs under autograd on its stage's thread. Replicas in one process call it at the same time.
  std::function<Value(const Value&)> forward;
  /// The tensor objects that `forward` uses, not copies: a pipeline moves and updates them in
  /// place. To tie a weight, list the same tensor in several layers, under any of its names.
  std::vector<NamedTensor> parameters{};
  /// State that `forward` keeps and that has no gradient, such as running statistics.
  std::vector<NamedTensor> buffers{};
  /// The switches that `forward` reads. One that also sets others comes before them.
  std::vector<std::shared_ptr<TrainingMode>> modes{};
  /// By name, the sources of the parameters that are placeholders. Such a parameter comes into
  /// being only in the processes whose stages use it, and stays there after a drain.
  std::map<std::string, TensorSource> sources{};
  /// Tells versions of what the sources read apart. A rank in which it is not rank 0's gets its
  /// parameters from rank 0.
  std::uint32_t sources_fingerprint = 0;
  /// Throws InvalidArgument for an input that `forward` cannot take. For the first layer, `push`
  /// calls it on each micro-batch, and so refuses the batch without harm to the pipeline.
  std::function<void(const Value& input, bool trains)> check_input{};
  /// Says that, from one drain to the next, `forward` calls the same operators with the same
  /// arguments for all inputs of one shape, and does nothing else. Its stage may then be compiled:
  /// `forward` runs only a few times, also on trial, and the operators are replayed.
  bool is_static = false;
};

/// A base for a `torch::nn::Module` that makes the promise of `Layer::is_static` for its own
/// `forward`. libtorch's own modules need none.
struct StaticModule {};

namespace detail {
std::vector<Layer> flatten(const torch::nn::Sequential& net);
}

/// What a pipeline runs: layers, of which each takes the output of the one before. Copies of a
/// Model share their tensors.
class Model {
 public:
  /// Throws InvalidArgument if there are no layers, one has no `forward`, or a tensor is undefined,
  /// has another's name, or is a placeholder without a source.
  explicit Model(std::vector<Layer> layers);

  /// Takes a `torch::nn::Sequential`, or whatever converts to one. The layers are its children,
  /// with each `Sequence` flattened.
  template <class Net>
    requires std::is_convertible_v<const Net&, const torch::nn::Sequential&>
  // NOLINTNEXTLINE(google-explicit-constructor): every function of a Model takes a Sequential.
  Model(const Net& net) : Model(detail::flatten(net)) {}

  [[nodiscard]] const std::vector<Layer>& layers() const { return layers_; }

 private:
  std::vector<Layer> layers_;
};

/// The names of the layers that a balance counts.
std::vector<std::string> layer_names(const Model& model);

}  // namespace millrace
