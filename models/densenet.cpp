// DenseNet-BC for small images (Huang et al., arXiv 1608.06993), with the names and initialisation
// of torchvision's larger DenseNets.

#include <millrace/sequence.h>

#include <torch/nn/init.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/pooling.h>

#include <string>

#include "models/architectures.h"
#include "models/branch.h"
#include "models/convolution.h"

namespace millrace::models {
namespace {

namespace nn = torch::nn;

constexpr int kBlocks = 3;
constexpr int kLayersPerBlock = 16;
constexpr std::int64_t kGrowth = 12;
constexpr std::int64_t kBottleneck = 4 * kGrowth;

struct Concatenate : nn::Cloneable<Concatenate>, StaticModule {
  void reset() override {}
  at::Tensor forward(const Pair& branches) {
    const auto& [main, skip] = branches;
    return at::cat({skip, main}, 1);
  }
};

nn::Conv2d conv(std::int64_t in, std::int64_t out, std::int64_t kernel) {
  nn::Conv2d layer = padded_conv(in, out, kernel);
  nn::init::kaiming_normal_(layer->weight);
  return layer;
}

Sequence dense_layer(std::int64_t in) {
  return {
      {"norm1", forking(nn::BatchNorm2d(in))},
      {"relu1", on_main(relu_in_place())},
      {"conv1", on_main(conv(in, kBottleneck, 1))},
      {"norm2", on_main(nn::BatchNorm2d(kBottleneck))},
      {"relu2", on_main(relu_in_place())},
      {"conv2", on_main(conv(kBottleneck, kGrowth, 3))},
      {"join", Concatenate()},
  };
}

Sequence dense_block(std::int64_t in) {
  Sequence block;
  for (int i = 0; i < kLayersPerBlock; ++i) {
    block->push_back("denselayer" + std::to_string(i + 1), dense_layer(in + (i * kGrowth)));
  }
  return block;
}

Sequence transition(std::int64_t in, std::int64_t out) {
  return {
      {"norm", nn::BatchNorm2d(in)},
      {"relu", relu_in_place()},
      {"conv", conv(in, out, 1)},
      {"pool", nn::AvgPool2d(2)},
  };
}

}  // namespace

nn::Sequential densenet100(const Shape& shape) {
  std::int64_t channels = 2 * kGrowth;
  Sequence features;
  features->push_back("conv0", conv(shape.channels, channels, 3));
  for (int block = 1; block <= kBlocks; ++block) {
    features->push_back("denseblock" + std::to_string(block), dense_block(channels));
    channels += kLayersPerBlock * kGrowth;
    if (block < kBlocks) {
      features->push_back("transition" + std::to_string(block), transition(channels, channels / 2));
      channels /= 2;
    }
  }
  features->push_back("norm5", nn::BatchNorm2d(channels));

  nn::Linear classifier(channels, shape.classes);
  nn::init::zeros_(classifier->bias);
  return {
      {"features", features},     {"relu", relu_in_place()},  {"avgpool", nn::AdaptiveAvgPool2d(1)},
      {"flatten", nn::Flatten()}, {"classifier", classifier},
  };
}

}  // namespace millrace::models
