#pragma once

// Layers for a block with a skip connection. Inside such a block a tuple travels from layer to
// layer: the main branch first, then whatever bypasses it. A cut can therefore fall anywhere in the
// block. The adaptors derive from the layer that they apply, so parameter names gain no extra
// level.

#include <millrace/model.h>

#include <torch/nn/module.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <tuple>
#include <utility>

namespace millrace::models {

using Pair = std::tuple<at::Tensor, at::Tensor>;
using Triple = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

/// The base for a `Derived` that is a `Layer` with another `forward`. `Layer`'s own `clone` would
/// return a plain `Layer`.
template <class Derived, class Layer>
class Adapted : public Layer, public StaticModule {
 public:
  // NOLINTNEXTLINE(bugprone-crtp-constructor-accessibility): `Derived` inherits this constructor.
  explicit Adapted(Layer layer) : Layer(std::move(layer)) {}

  [[nodiscard]] std::shared_ptr<torch::nn::Module> clone(
      const std::optional<torch::Device>& device) const override {
    return std::make_shared<Derived>(*std::static_pointer_cast<Layer>(Layer::clone(device)));
  }
};

/// Opens a branch: `x` becomes `(layer(x), x)`.
template <class Layer>
class Fork final : public Adapted<Fork<Layer>, Layer> {
 public:
  using Adapted<Fork, Layer>::Adapted;

  Pair forward(const at::Tensor& input) { return {Layer::forward(input), input}; }
};

/// Applies `Layer` to one element of a tuple and passes the others on.
template <std::size_t Index, class Tuple, class Layer>
class OnElement final : public Adapted<OnElement<Index, Tuple, Layer>, Layer> {
 public:
  using Adapted<OnElement, Layer>::Adapted;

  Tuple forward(Tuple branches) {
    std::get<Index>(branches) = Layer::forward(std::get<Index>(branches));
    return branches;
  }
};

template <class Layer>
auto forking(const torch::nn::ModuleHolder<Layer>& layer) {
  return std::make_shared<Fork<Layer>>(*layer);
}

template <class Tuple = Pair, class Layer>
auto on_main(const torch::nn::ModuleHolder<Layer>& layer) {
  return std::make_shared<OnElement<0, Tuple, Layer>>(*layer);
}

template <class Layer>
auto on_skip(const torch::nn::ModuleHolder<Layer>& layer) {
  return std::make_shared<OnElement<1, Pair, Layer>>(*layer);
}

}  // namespace millrace::models
