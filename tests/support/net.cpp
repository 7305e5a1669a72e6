#include "tests/support/net.h"

#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include <algorithm>

namespace millrace::test {
namespace {

namespace nn = torch::nn;

template <class Out, class In>
struct Custom : nn::Module {
  Custom(std::function<Out(In, const Tensors&)> body, Tensors given)
      : function(std::move(body)), weights(std::move(given)) {
    for (std::size_t i = 0; i < weights.size(); ++i) {
      register_parameter("w" + std::to_string(i), weights[i]);
    }
  }
  Out forward(In input) { return function(std::move(input), weights); }

  std::function<Out(In, const Tensors&)> function;
  Tensors weights;
};

}  // namespace

Net::Net(at::ScalarType type, std::uint64_t seed)
    : net_(std::make_shared<nn::Sequential>()), type_(type) {
  at::manual_seed(seed);
}

template <class Module>
Net& Net::add(Module module) {
  for (const Tensors& tensors : {module->parameters(), module->buffers()}) {
    for (const Tensor& tensor : tensors) {
      if (tensor.is_floating_point()) {
        tensor.set_data(tensor.detach().to(type_));
      }
    }
  }
  (*net_)->push_back(std::move(module));
  return *this;
}

Net& Net::linear(int in, int out) { return add(nn::Linear(in, out)); }
Net& Net::conv(int in, int out) {
  return add(nn::Conv2d(nn::Conv2dOptions(in, out, 3).padding(1).bias(false)));
}
Net& Net::batch_norm(int channels) { return add(nn::BatchNorm2d(channels)); }
Net& Net::layer_norm(int width) { return add(nn::LayerNorm(nn::LayerNormOptions({width}))); }
Net& Net::embedding(int tokens, int width) { return add(nn::Embedding(tokens, width)); }
Net& Net::relu_in_place() { return add(nn::ReLU(nn::ReLUOptions(true))); }
Net& Net::tanh() { return add(nn::Tanh()); }
Net& Net::dropout(double p) { return add(nn::Dropout(p)); }
Net& Net::flatten() { return add(nn::Flatten()); }

Net& Net::again(int layer) {
  (*net_)->push_back(nn::AnyModule((*net_)->begin()[layer]));
  return *this;
}

Net& Net::map(std::function<Tensor(const Tensor&)> function) {
  return custom<Tensor, Tensor>(
      [body = std::move(function)](const Tensor& x, const Tensors&) { return body(x); });
}

template <class Out, class In>
Net& Net::custom(std::function<Out(In, const Tensors&)> function,
                 const std::vector<std::vector<std::int64_t>>& shapes, Tensors weights) {
  for (const auto& shape : shapes) {
    weights.push_back(at::randn(shape, type_).mul(0.5));
  }
  return add(std::make_shared<Custom<Out, In>>(std::move(function), std::move(weights)));
}

using Shapes = const std::vector<std::vector<std::int64_t>>&;
template Net& Net::custom(std::function<Tensor(Tensor, const Tensors&)>, Shapes, Tensors);
template Net& Net::custom(std::function<Tensors(Tensor, const Tensors&)>, Shapes, Tensors);
template Net& Net::custom(std::function<Tensor(Tensors, const Tensors&)>, Shapes, Tensors);
template Net& Net::custom(std::function<Tensors(Tensors, const Tensors&)>, Shapes, Tensors);

int Net::size() const { return static_cast<int>((*net_)->size()); }

Value Net::forward(const Value& input, int first, int end) const {
  nn::AnyValue value = input.form() == Value::Form::vector ? nn::AnyValue(input.tensors())
                                                           : nn::AnyValue(input.tensor());
  for (int layer = first; layer < (end < 0 ? size() : end); ++layer) {
    value = (*net_)->begin()[layer].any_forward(std::move(value));
  }
  const Tensors* several = value.try_get<Tensors>();
  return several != nullptr ? Value(*several) : Value(value.get<Tensor>());
}

Tensors Net::parameters(int first, int end) const {
  Tensors distinct;
  for (int layer = first; layer < (end < 0 ? size() : end); ++layer) {
    for (const Tensor& parameter : (*net_)->ptr(layer)->parameters()) {
      if (std::ranges::none_of(distinct, [&](const Tensor& t) { return t.is_same(parameter); })) {
        distinct.push_back(parameter);
      }
    }
  }
  return distinct;
}

State Net::state() const {
  State copies;
  for (const auto& tensors : {(*net_)->named_parameters(), (*net_)->named_buffers()}) {
    for (const auto& item : tensors) {
      copies[item.key()] = item.value().detach().cpu().clone();
    }
  }
  return copies;
}

void Net::set_training(int layer, bool training) const { (*net_)->ptr(layer)->train(training); }
void Net::set_training(bool training) const { (*net_)->train(training); }
bool Net::is_training(int layer) const { return (*net_)->ptr(layer)->is_training(); }

Net conv_net(at::ScalarType type) {
  return Net(type)
      .conv(2, 3)
      .batch_norm(3)
      .relu_in_place()
      .conv(3, 2)
      .batch_norm(2)
      .flatten()
      .linear(32, kWidth)
      .layer_norm(kWidth)
      .relu_in_place()
      .linear(kWidth, kClasses);
}

Net mlp(int depth, at::ScalarType type) {
  Net net(type);
  for (int hidden = 1; hidden < depth; ++hidden) {
    net.linear(kWidth, kWidth).tanh();
  }
  return net.linear(kWidth, kClasses);
}

Net tied_net() {
  Net net;
  net.embedding(kClasses, kWidth).linear(kWidth, kWidth).tanh().linear(kWidth, kWidth).tanh();
  return net.custom<Tensor, Tensor>(
      [](const Tensor& x, const Tensors& w) { return at::linear(x, w[0]).transpose(1, 2); }, {},
      net.parameters(0, 1));
}

Batch image_batch(int rows, at::ScalarType type) {
  return {at::randn({rows, 2, 4, 4}, type), at::randint(kClasses, {rows}, at::kLong)};
}

Batch vector_batch(int rows, at::ScalarType type) {
  return {at::randn({rows, kWidth}, type), at::randint(kClasses, {rows}, at::kLong)};
}

Batch token_batch(int rows) {
  return {at::randint(kClasses, {rows, 3}, at::kLong), at::randint(kClasses, {rows, 3}, at::kLong)};
}

std::vector<Batch> batches(const std::vector<int>& rows, const std::function<Batch(int)>& make) {
  at::manual_seed(rows.size());
  std::vector<Batch> made;
  std::ranges::transform(rows, std::back_inserter(made), make);
  return made;
}

std::vector<Batch> image_batches(const std::vector<int>& rows) {
  return batches(rows, [](int count) { return image_batch(count); });
}

std::vector<Batch> vector_batches(const std::vector<int>& rows) {
  return batches(rows, [](int count) { return vector_batch(count); });
}

std::vector<int> even_balance(int layers, int chunks) {
  std::vector<int> balance;
  for (int chunk = 0; chunk < chunks; ++chunk) {
    balance.push_back(layers * (chunk + 1) / chunks - layers * chunk / chunks);
  }
  return balance;
}

}  // namespace millrace::test
