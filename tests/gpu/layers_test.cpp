// CUDA's own kernels for common layers, in two stages on one GPU. All is skipped without one.

#include <millrace/system.h>

#include <ATen/ops/cat.h>
#include <ATen/ops/lstm.h>
#include <ATen/ops/rand_like.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/zeros.h>

#include <cmath>

#include "tests/gpu/without_gpu.h"
#include "tests/support/checks.h"

namespace millrace::test {
namespace {

constexpr int kTokens = 16;
constexpr int kModelWidth = 64;

Net image_net() {
  return Net(at::kFloat)
      .conv(8, 16)
      .batch_norm(16)
      .tanh()
      .conv(16, 16)
      .flatten()
      .linear(16 * 8 * 8, kClasses);
}

Net attention_net(double dropout) {
  const auto attend = [=](const Tensor& x) {
    const Tensor heads = x.unflatten(2, {2, -1}).transpose(1, 2);
    return at::scaled_dot_product_attention(heads, heads, heads, {}, dropout, /*is_causal=*/true)
        .transpose(1, 2)
        .flatten(2);
  };
  return Net(at::kFloat)
      .linear(kModelWidth, kModelWidth)
      .map(attend)
      .linear(kModelWidth, kModelWidth)
      .map(attend)
      .flatten()
      .linear(kTokens * kModelWidth, kClasses);
}

Net recurrent_net() {
  const auto lstm = [](const Tensor& x, const Tensors& w) {
    const Tensor zeros = at::zeros({1, x.size(0), 8}, x.options());
    return std::get<0>(at::lstm(x, {zeros, zeros}, w, /*has_biases=*/false, /*num_layers=*/1,
                                /*dropout=*/0, /*train=*/true, /*bidirectional=*/false,
                                /*batch_first=*/true));
  };
  return Net(at::kFloat)
      .linear(kModelWidth, 8)
      .custom<Tensor, Tensor>(lstm, {{32, 8}, {32, 8}})
      .flatten()
      .linear(kTokens * 8, kClasses);
}

Net noisy_net() {
  return Net(at::kFloat)
      .linear(kModelWidth, 8)
      .dropout(0.3)
      .map([](const Tensor& x) { return x.add(at::rand_like(x)); })
      .flatten()
      .dropout(0.5)
      .linear(kTokens * 8, kClasses);
}

struct Mode {
  bool on_gpu = true;
  bool graphs = false;
  bool bfloat16 = false;
  bool channels_last = false;
  std::uint64_t seed = 0;
};

class GpuLayers : public testing::Test {
 protected:
  void SetUp() override {
    if (const SystemInfo info = system_info(); !kWithoutGpu && info.gpus == 0) {
      GTEST_SKIP() << info.why_no_gpus;
    }
  }

  /// How far two epochs move the parameters, as one vector.
  static Tensor movement(const Net& net, std::vector<std::int64_t> sample, const Mode& mode) {
    sample.insert(sample.begin(), 8);
    const std::vector<Batch> stream = batches(std::vector(5, 8), [&](int rows) {
      return Batch{at::randn(sample, at::kFloat), at::randint(kClasses, {rows}, at::kLong)};
    });
    const auto flat = [&] {
      Tensors parts;
      for (const Tensor& parameter : net.parameters()) {
        parts.push_back(parameter.variable_data().cpu().flatten());
      }
      return at::cat(parts);
    };
    const Tensor before = flat();

    Options options = options_for("online");
    options.optimizer = SGD{.lr = 1.0 / 512};
    options.devices = {mode.on_gpu ? gpu().str() : "cpu"};
    options.cuda_graphs = mode.graphs;
    options.autocast_bfloat16 = mode.bfloat16;
    options.seed = mode.seed;
    Pipeline pipeline(net,
                      {.balance = even_balance(net.size(), 2), .channels_last = mode.channels_last},
                      options);
    train(pipeline, stream);
    train(pipeline, stream);
    for (const StageStats& stage : pipeline.stats().stages) {
      const bool replays = mode.graphs && !kWithoutGpu;
      EXPECT_EQ(stage.captures, replays ? 1 : 0) << stage.graph_obstacle;
      EXPECT_EQ(stage.replays, replays ? 2 * 5 * 3 : 0) << stage.graph_obstacle;
    }
    return flat().sub(before);
  }

  static double error_of(const Tensor& actual, const Tensor& expected) {
    return actual.sub(expected).norm().div(expected.norm()).item<double>();
  }

  /// TF32 keeps 11 bits and bfloat16 8. Graphs run the kernels that a plain pass does.
  static void expect_the_cpus_result(const std::function<Net()>& make,
                                     const std::vector<std::int64_t>& sample, Mode mode) {
    SCOPED_TRACE(testing::Message()
                 << "bfloat16 " << mode.bfloat16 << ", channels-last " << mode.channels_last);
    const Tensor plain = movement(make(), sample, mode);
    EXPECT_LT(error_of(plain, movement(make(), sample, {.on_gpu = false})),
              mode.bfloat16 ? 0.03 : 0.003);
    mode.graphs = true;
    EXPECT_LT(error_of(movement(make(), sample, mode), plain), mode.bfloat16 ? 0.01 : 0.001);
  }

  static void expect_draws_by_the_seed_alone(const std::function<Net()>& make, Mode mode) {
    const Tensor plain = movement(make(), {kTokens, kModelWidth}, mode);
    mode.graphs = true;
    EXPECT_LT(error_of(movement(make(), {kTokens, kModelWidth}, mode), plain),
              mode.bfloat16 ? 0.01 : 0.001);
    mode.seed = 1;
    EXPECT_GT(error_of(movement(make(), {kTokens, kModelWidth}, mode), plain), 0.1);
  }
};

TEST_F(GpuLayers, ConvolutionsInEachPrecisionAndLayout) {
  for (const bool bfloat16 : {false, true}) {
    for (const bool channels_last : {false, true}) {
      expect_the_cpus_result(image_net, {8, 8, 8},
                             {.bfloat16 = bfloat16, .channels_last = channels_last});
    }
  }
}

TEST_F(GpuLayers, Attention) {
  for (const bool bfloat16 : {false, true}) {
    expect_the_cpus_result([] { return attention_net(0); }, {kTokens, kModelWidth},
                           {.bfloat16 = bfloat16});
  }
}

TEST_F(GpuLayers, AnLstm) { expect_the_cpus_result(recurrent_net, {kTokens, kModelWidth}, {}); }

TEST_F(GpuLayers, DropoutAndNoise) { expect_draws_by_the_seed_alone(noisy_net, {}); }

TEST_F(GpuLayers, AttentionWithDropout) {
  for (const bool bfloat16 : {false, true}) {
    expect_draws_by_the_seed_alone([] { return attention_net(0.4); }, {.bfloat16 = bfloat16});
  }
}

TEST_F(GpuLayers, PinnedInputMayBeOverwrittenAtOnce) {
  const std::vector<Batch> stream = image_batches(std::vector(8, 1024));
  Options options = options_for("online");
  const State expected = trained(conv_net(), {5, 5}, options, stream);
  options.devices = {gpu().str()};
  const Net net = conv_net();
  Pipeline pipeline(net, {.balance = {5, 5}, .channels_last = true}, options);
  const Tensor first = stream[0].input.tensor();
  const Tensor buffer = kWithoutGpu ? first.clone() : first.pin_memory();
  for (const auto& [input, target] : stream) {
    pipeline.push(buffer.copy_(input.tensor()), target);
    buffer.fill_(NAN);
  }
  pipeline.drain();
  EXPECT_TRUE(near(net.state(), expected));
}

}  // namespace
}  // namespace millrace::test
