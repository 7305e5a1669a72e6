// A model whose layers are no torch::nn::Modules: plain functions, with their tensors listed.

#include <millrace/millrace.h>

#include <ATen/ops/dropout.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>

#include <cmath>
#include <iostream>

namespace {

millrace::Layer dense(const std::string& name, int inputs, int outputs) {
  const at::Tensor weight = at::randn({inputs, outputs}).div(std::sqrt(inputs)).requires_grad_();
  const at::Tensor bias = at::zeros({outputs}).requires_grad_();
  // Copies of an at::Tensor are one tensor, so the lambda sees it move and change.
  return {.name = name,
          .forward = [=](const millrace::Value& x) { return x.tensor().mm(weight).add(bias); },
          .parameters = {{name + ".weight", weight}, {name + ".bias", bias}}};
}

millrace::Layer relu_with_dropout(const std::string& name) {
  // The pipeline switches it to evaluation for predictions.
  const auto mode = std::make_shared<millrace::TrainingMode>();
  const auto forward = [mode](const millrace::Value& x) {
    return at::dropout(x.tensor().relu(), 0.1, mode->is_training());
  };
  return {.name = name, .forward = forward, .modes = {mode}};
}

millrace::Batch next_batch(int samples) {
  const at::Tensor x = at::randn({samples, 8});
  return {x, x.argmax(1)};
}

}  // namespace

int main() try {
  const millrace::Model model(
      {dense("hidden", 8, 64), relu_with_dropout("activation"), dense("head", 64, 8)});
  millrace::Options options{
      .stages = 2, .loss = millrace::cross_entropy, .optimizer = millrace::Adam{.lr = 1e-2}};
  options.keep_results = false;
  options.metric = millrace::count_correct;

  millrace::Pipeline pipeline(model, millrace::balance(model, next_batch(32), options), options);
  for (int step = 0; step < 500; ++step) {
    const auto [x, y] = next_batch(32);
    pipeline.push(x, y);
  }

  constexpr int kTestSamples = 1000;
  const auto [x, y] = next_batch(kTestSamples);
  const double accuracy = pipeline.evaluate(x, y).metric / kTestSamples;
  std::cout << "accuracy " << accuracy << '\n';
  return accuracy > 0.8 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
