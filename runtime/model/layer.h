#pragma once

#include <millrace/value.h>

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

// The runtime's view of a user's network. Only layer.cpp includes torch::nn, which is slow to
// compile.

namespace torch::nn {
class Module;
class Sequential;
}  // namespace torch::nn

namespace millrace {

struct NamedTensor {
  /// Dotted, as in the whole network's `state_dict()`.
  std::string name;
  at::Tensor tensor;
};

using TensorMap = std::map<std::string, at::Tensor>;

/// A child of the network, or of a Sequence in it. A cut may fall between any two.
struct Layer {
  std::string name;
  std::function<Value(const Value&)> forward;
  /// The module's own tensors, not copies. A tied one appears under each of its names.
  std::vector<NamedTensor> parameters;
  std::vector<NamedTensor> buffers;
  std::shared_ptr<torch::nn::Module> module;
};

/// Throws InvalidArgument if there are no layers.
std::vector<Layer> flatten(const torch::nn::Sequential& net);

std::vector<std::string> names_of(std::span<const Layer> layers);
std::vector<std::int64_t> parameter_counts(std::span<const Layer> layers);

/// Parameters and buffers, under each of their names.
template <class Visit>
void for_each_tensor(std::span<const Layer> layers, Visit&& visit) {
  for (const Layer& layer : layers) {
    for (const auto* tensors : {&layer.parameters, &layer.buffers}) {
      for (const NamedTensor& named : *tensors) {
        visit(named);
      }
    }
  }
}

/// Whether two of the groups contain the same module object.
bool share_a_module(const std::vector<std::span<const Layer>>& groups);

/// Remembers which submodules are in training mode, and switches between that and `eval()`.
class Modes {
 public:
  Modes() = default;
  explicit Modes(std::span<const Layer> layers);

  /// Costs nothing unless it changes something.
  void set_evaluating(bool evaluating);
  [[nodiscard]] bool evaluating() const { return evaluating_; }

  /// Whether each is in training mode.
  [[nodiscard]] std::vector<bool> flags() const;
  /// Puts the modules into the modes that those of another copy of the network have.
  void impose(const std::vector<bool>& flags);

 private:
  /// Parents first, since setting a module's mode also sets its children's.
  std::vector<std::pair<std::shared_ptr<torch::nn::Module>, bool>> training_;
  bool evaluating_ = false;
};

}  // namespace millrace
