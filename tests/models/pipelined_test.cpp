#include <millrace/millrace.h>

#include <gtest/gtest.h>

#include "models/registry.h"

namespace millrace {
namespace {

/// The weights after two steps in float64, in `chunks` chunks of about as many layers.
std::map<std::string, at::Tensor> pipelined(const std::string& model, const std::string& schedule,
                                            int chunks) {
  const models::Shape shape{.height = 16, .width = 16};
  at::manual_seed(0);
  torch::nn::Sequential net = models::make(model, shape);
  for (const auto& tensors : {net->parameters(), net->buffers()}) {
    for (const at::Tensor& tensor : tensors) {
      tensor.set_data(tensor.is_floating_point() ? tensor.detach().to(at::kDouble) : tensor);
    }
  }
  Plan plan{.balance = std::vector(chunks, static_cast<int>(layer_names(net).size()) / chunks)};
  plan.balance.back() = -1;
  Pipeline pipeline(net, plan,
                    {.loss = cross_entropy,
                     .optimizer = SGD{.lr = 1e-3},
                     .schedule = schedule,
                     .devices = {"cpu"},
                     .microbatches = 2,
                     .threads = 1,
                     .recompute = chunks > 1});
  const auto classes = [&](at::IntArrayRef size) {
    return at::randint(shape.classes, size, at::kLong);
  };
  for (int step = 0; step < 2; ++step) {
    if (models::takes_tokens(model)) {
      const at::Tensor tokens = classes({6, 9 + step});
      pipeline.push(tokens, tokens.roll(-1, 1));
    } else {
      const at::Tensor labels = classes({6});
      pipeline.push(at::randn({6, shape.channels, shape.height, shape.width}, at::kDouble), labels);
    }
  }
  return pipeline.weights();
}

// One of each kind of block; the other ResNets only have more of them.
TEST(PipelinedModels, GiveTheUncutResultWhenCutInsideTheirBlocks) {
  for (const char* model :
       {"lenet", "convnet", "resnet20", "resnet50", "densenet100", "gpt-tiny"}) {
    const auto uncut = pipelined(model, "sequential", 1);
    for (const auto& [name, tensor] : pipelined(model, "zero-bubble", 7)) {
      ASSERT_TRUE(tensor.allclose(uncut.at(name), 1e-9, 1e-9)) << model << ": " << name;
    }
  }
}

}  // namespace
}  // namespace millrace
