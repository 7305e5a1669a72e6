// ResNets (He et al., arXiv 1512.03385), with torchvision's names, strides and initialisation.

#include <millrace/sequence.h>

#include <torch/nn/init.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/pooling.h>

#include <string>
#include <vector>

#include "models/architectures.h"
#include "models/branch.h"
#include "models/convolution.h"

namespace millrace::models {
namespace {

namespace nn = torch::nn;

/// One convolution of a block's main branch.
struct ConvSpec {
  std::int64_t channels;
  std::int64_t kernel;
  std::int64_t stride = 1;
};

using BlockSpec = std::vector<ConvSpec>;
using BlockKind = BlockSpec (*)(std::int64_t width, std::int64_t stride);

BlockSpec basic(std::int64_t width, std::int64_t stride) {
  return {{width, 3, stride}, {width, 3}};
}

BlockSpec bottleneck(std::int64_t width, std::int64_t stride) {
  return {{width, 1}, {width, 3, stride}, {4 * width, 1}};
}

struct AddAndRelu : nn::Cloneable<AddAndRelu>, StaticModule {
  void reset() override {}
  at::Tensor forward(const Pair& branches) {
    const auto& [main, skip] = branches;
    return main.add_(skip).relu_();
  }
};

nn::Conv2d conv(std::int64_t in, const ConvSpec& spec) {
  nn::Conv2d layer = padded_conv(in, spec.channels, spec.kernel, spec.stride);
  nn::init::kaiming_normal_(layer->weight, 0, torch::kFanOut, torch::kReLU);
  return layer;
}

SequenceOf<Pair> projection(std::int64_t in, std::int64_t out, std::int64_t stride) {
  return SequenceOf<Pair>(on_skip(conv(in, {out, 1, stride})), on_skip(nn::BatchNorm2d(out)));
}

// The skip tensor crosses every cut inside the block, so it travels in its smaller form: a strided
// projection, which halves it, comes first, and one that only widens it comes last.
Sequence residual_block(std::int64_t in, const BlockSpec& convs, std::int64_t stride) {
  const std::int64_t out = convs.back().channels;
  Sequence block;
  block->push_back("conv1", forking(conv(in, convs.front())));
  if (stride > 1) {
    block->push_back("downsample", projection(in, out, stride));
  }
  block->push_back("bn1", on_main(nn::BatchNorm2d(convs.front().channels)));
  for (std::size_t i = 1; i < convs.size(); ++i) {
    block->push_back("relu" + std::to_string(i), on_main(relu_in_place()));
    const std::string number = std::to_string(i + 1);
    block->push_back("conv" + number, on_main(conv(convs[i - 1].channels, convs[i])));
    block->push_back("bn" + number, on_main(nn::BatchNorm2d(convs[i].channels)));
  }
  if (stride == 1 && in != out) {
    block->push_back("downsample", projection(in, out, stride));
  }
  block->push_back("join", AddAndRelu());
  return block;
}

nn::Sequential stem(const Shape& shape, const ConvSpec& spec) {
  return {
      {"conv1", conv(shape.channels, spec)},
      {"bn1", nn::BatchNorm2d(spec.channels)},
      {"relu", relu_in_place()},
  };
}

/// Appends the classifier and a group of blocks per entry of `depths`. Each group after the first
/// halves the image and doubles the width.
void append_body(nn::Sequential& net, BlockKind kind, std::int64_t stem_width,
                 const std::vector<int>& depths, std::int64_t classes) {
  std::int64_t channels = stem_width;
  for (std::size_t group = 0; group < depths.size(); ++group) {
    Sequence blocks;
    for (int i = 0; i < depths[group]; ++i) {
      const std::int64_t stride = group > 0 && i == 0 ? 2 : 1;
      const BlockSpec convs = kind(stem_width << group, stride);
      blocks->push_back(residual_block(channels, convs, stride));
      channels = convs.back().channels;
    }
    net->push_back("layer" + std::to_string(group + 1), blocks);
  }
  net->push_back("avgpool", nn::AdaptiveAvgPool2d(1));
  net->push_back("flatten", nn::Flatten());
  net->push_back("fc", nn::Linear(channels, classes));
}

nn::Sequential imagenet_resnet(const Shape& shape, BlockKind kind, const std::vector<int>& depths) {
  constexpr std::int64_t kWidth = 64;
  nn::Sequential net = stem(shape, {kWidth, 7, 2});
  net->push_back("maxpool", nn::MaxPool2d(nn::MaxPool2dOptions(3).stride(2).padding(1)));
  append_body(net, kind, kWidth, depths, shape.classes);
  return net;
}

}  // namespace

nn::Sequential resnet20(const Shape& shape) {
  constexpr std::int64_t kWidth = 16;
  nn::Sequential net = stem(shape, {kWidth, 3});
  append_body(net, basic, kWidth, {3, 3, 3}, shape.classes);
  return net;
}

nn::Sequential resnet18(const Shape& shape) { return imagenet_resnet(shape, basic, {2, 2, 2, 2}); }

nn::Sequential resnet50(const Shape& shape) {
  return imagenet_resnet(shape, bottleneck, {3, 4, 6, 3});
}

nn::Sequential resnet101(const Shape& shape) {
  return imagenet_resnet(shape, bottleneck, {3, 4, 23, 3});
}

nn::Sequential resnet152(const Shape& shape) {
  return imagenet_resnet(shape, bottleneck, {3, 8, 36, 3});
}

}  // namespace millrace::models
