#pragma once

#include <millrace/model.h>
#include <millrace/value.h>

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace torch::nn {
class Sequential;
}

namespace millrace::test {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using State = std::map<std::string, Tensor>;

/// Builds a `torch::nn::Sequential` of real libtorch modules, and runs it without the runtime.
/// It spares each test file the half minute that torch::nn's headers take to compile.
class Net {
 public:
  /// Seeds libtorch, so that the same calls give the same weights.
  explicit Net(at::ScalarType type = at::kDouble, std::uint64_t seed = 0);

  operator const torch::nn::Sequential&() const { return *net_; }

  Net& linear(int in, int out);
  /// 3x3, padded.
  Net& conv(int in, int out);
  Net& batch_norm(int channels);
  Net& layer_norm(int width);
  Net& embedding(int tokens, int width);
  Net& relu_in_place();
  Net& tanh();
  Net& dropout(double p);
  Net& flatten();
  /// The same module object once more.
  Net& again(int layer);
  Net& map(std::function<Tensor(const Tensor&)> function);

  /// A layer with random parameters of these shapes, or with the given ones. `In` and `Out` are
  /// Tensor or Tensors.
  template <class Out, class In>
  Net& custom(std::function<Out(In, const Tensors& weights)> function,
              const std::vector<std::vector<std::int64_t>>& shapes = {}, Tensors weights = {});

  [[nodiscard]] int size() const;
  /// Layers from `first` up to `end`; -1 is the last.
  [[nodiscard]] Value forward(const Value& input, int first = 0, int end = -1) const;
  /// Each once.
  [[nodiscard]] Tensors parameters(int first = 0, int end = -1) const;
  /// Copies of all parameters and buffers, on the CPU.
  [[nodiscard]] State state() const;
  void set_training(int layer, bool training) const;
  void set_training(bool training) const;
  [[nodiscard]] bool is_training(int layer) const;

 private:
  template <class Module>
  Net& add(Module module);

  std::shared_ptr<torch::nn::Sequential> net_;
  at::ScalarType type_;
};

// Networks for inputs of [N, 2, 4, 4] and [N, kWidth], with kClasses outputs.
inline constexpr int kWidth = 6;
inline constexpr int kClasses = 5;
/// 10 layers: convolutions, both kinds of norm, and in-place ReLUs.
Net conv_net(at::ScalarType type = at::kDouble);
/// `2 * depth - 1` layers, without state other than weights.
Net mlp(int depth = 3, at::ScalarType type = at::kDouble);
/// 6 layers for tokens of [N, 3]; the first and the last share their weight.
Net tied_net();

Batch image_batch(int rows, at::ScalarType type = at::kDouble);
Batch vector_batch(int rows, at::ScalarType type = at::kDouble);
Batch token_batch(int rows);
std::vector<Batch> batches(const std::vector<int>& rows, const std::function<Batch(int)>& make);
std::vector<Batch> image_batches(const std::vector<int>& rows);
std::vector<Batch> vector_batches(const std::vector<int>& rows);

/// As even as can be.
std::vector<int> even_balance(int layers, int chunks);

inline std::vector<Layer> flatten(const Model& model) { return model.layers(); }

}  // namespace millrace::test
