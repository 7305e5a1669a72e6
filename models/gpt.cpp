// A small decoder in the manner of GPT-2. Between blocks travels (x, mask), and inside a residual
// branch (branch, x, mask).

#include <millrace/sequence.h>

#include <ATen/ops/empty.h>
#include <torch/nn/init.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include <vector>

#include "models/architectures.h"
#include "models/branch.h"

namespace millrace::models {
namespace {

namespace nn = torch::nn;

constexpr int kDecoderBlocks = 4;
constexpr std::int64_t kWidth = 128;
constexpr std::int64_t kHeads = 4;
constexpr double kDropout = 0.1;
constexpr double kInitialDeviation = 0.02;

/// Token ids [N, T] to their embeddings [N, T, kWidth] and the causal mask [T, T].
class Embedding : public nn::Cloneable<Embedding>, public StaticModule {
 public:
  Embedding(std::int64_t vocabulary, std::int64_t max_length)
      : vocabulary_(vocabulary), max_length_(max_length) {
    Embedding::reset();
  }

  void reset() override {
    weight_ = register_parameter("weight",
                                 at::empty({vocabulary_, kWidth}).normal_(0, kInitialDeviation));
    positions_ = register_parameter("positions",
                                    at::empty({max_length_, kWidth}).normal_(0, kInitialDeviation));
  }

  Pair forward(const at::Tensor& tokens) {
    TORCH_CHECK(tokens.dim() == 2 && tokens.size(1) <= max_length_,
                "gpt-tiny takes token ids of shape [N, T] with T at most ", max_length_,
                ", but got ", tokens.sizes());
    const std::int64_t length = tokens.size(1);
    return {at::embedding(weight_, tokens) + positions_.narrow(0, 0, length),
            at::ones({length, length}, tokens.options().dtype(at::kBool)).tril_()};
  }

  [[nodiscard]] const at::Tensor& weight() const { return weight_; }

 private:
  std::int64_t vocabulary_;
  std::int64_t max_length_;
  at::Tensor weight_;
  at::Tensor positions_;
};

/// Opens a residual branch with a layer norm.
struct NormAndFork final : Adapted<NormAndFork, nn::LayerNormImpl> {
  using Adapted::Adapted;

  Triple forward(const Pair& input) {
    const auto& [x, mask] = input;
    return {LayerNormImpl::forward(x), x, mask};
  }
};

/// Takes queries, keys and values side by side in the last dimension.
struct Attend : nn::Cloneable<Attend>, StaticModule {
  void reset() override {}
  Triple forward(const Triple& input) {
    const auto& [packed, x, mask] = input;
    // [N, T, 3 * kWidth] to three of [N, kHeads, T, kWidth / kHeads].
    const std::vector<at::Tensor> qkv =
        packed.unflatten(2, {3, kHeads, kWidth / kHeads}).permute({2, 0, 3, 1, 4}).unbind();
    const at::Tensor heads = at::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], mask);
    return {heads.transpose(1, 2).flatten(2), x, mask};
  }
};

/// Closes a residual branch.
struct DropAndAdd final : Adapted<DropAndAdd, nn::DropoutImpl> {
  using Adapted::Adapted;

  Pair forward(const Triple& input) {
    const auto& [branch, x, mask] = input;
    // Not in place: under autocast that would round the residual stream to the branch's type.
    return {x + DropoutImpl::forward(branch), mask};
  }
};

/// Logits as [N, vocabulary, T], the layout that cross-entropy takes.
class Head : public nn::Cloneable<Head>, public StaticModule {
 public:
  explicit Head(const at::Tensor& embedding) : weight_(register_parameter("weight", embedding)) {}

  /// Only `clone` calls this, and overwrites the new weight: the original's must not be shared.
  void reset() override { weight_ = register_parameter("weight", at::empty_like(weight_)); }

  at::Tensor forward(const Pair& input) {
    return at::linear(std::get<0>(input), weight_).transpose(1, 2);
  }

 private:
  at::Tensor weight_;
};

nn::LayerNorm layer_norm() { return nn::LayerNorm(nn::LayerNormOptions({kWidth})); }

auto linear(std::int64_t in, std::int64_t out) {
  nn::Linear layer(in, out);
  nn::init::normal_(layer->weight, 0, kInitialDeviation);
  nn::init::zeros_(layer->bias);
  return on_main<Triple>(layer);
}

SequenceOf<Pair> transformer_block() {
  return {
      {"norm1", NormAndFork(*layer_norm())},
      {"qkv", linear(kWidth, 3 * kWidth)},
      {"attend", Attend()},
      {"projection", linear(kWidth, kWidth)},
      {"join1", DropAndAdd(nn::DropoutImpl(kDropout))},
      {"norm2", NormAndFork(*layer_norm())},
      {"fc1", linear(kWidth, 4 * kWidth)},
      {"gelu", on_main<Triple>(nn::GELU())},
      {"fc2", linear(4 * kWidth, kWidth)},
      {"join2", DropAndAdd(nn::DropoutImpl(kDropout))},
  };
}

}  // namespace

nn::Sequential gpt_tiny(const Shape& shape) {
  const auto embedding = std::make_shared<Embedding>(shape.classes, shape.width);
  SequenceOf<Pair> blocks;
  for (int i = 0; i < kDecoderBlocks; ++i) {
    blocks->push_back(transformer_block());
  }
  return {
      {"embedding", embedding},
      {"dropout", on_main(nn::Dropout(kDropout))},
      {"blocks", blocks},
      {"norm", on_main(layer_norm())},
      {"head", Head(embedding->weight())},
  };
}

}  // namespace millrace::models
