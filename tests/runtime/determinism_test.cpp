// What must not change the result: timing, the cut, recomputation, and looking at the model.

#include <ATen/ops/native_dropout.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/randn_like.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include <random>
#include <thread>

#include "tests/support/checks.h"
#include "tests/support/reference.h"

namespace millrace::test {
namespace {

Tensor dawdle(const Tensor& x) {
  thread_local std::minstd_rand random{std::random_device()()};
  std::this_thread::sleep_for(std::chrono::microseconds(random() % 700));
  return x;
}

/// 12 layers that draw in several ways, keep statistics, and take a random time.
Net noisy_net(at::ScalarType type = at::kFloat) {
  return Net(type)
      .conv(2, 3)
      .dropout(0.3)
      .map(dawdle)
      .batch_norm(3)
      .map([](const Tensor& x) { return x.add(at::randn_like(x), 0.1); })
      .flatten()
      .map(dawdle)
      .linear(48, kWidth)
      .map([](const Tensor& x) { return std::get<0>(at::native_dropout(x, 0.2, true)); })
      .map([](const Tensor& x) { return x.mul(at::rand(x.sizes(), x.options())); })
      .map(dawdle)
      .linear(kWidth, kClasses);
}

std::vector<Batch> float_images(int count) {
  return batches(std::vector(count, 8), [](int rows) { return image_batch(rows, at::kFloat); });
}

const std::vector<int> kFourChunks{3, 3, 3, 3};

using Determinism = PerSchedule;
INSTANTIATE_TEST_SUITE_P(All, Determinism, testing::ValuesIn(kPipelined), name_of_schedule);

TEST_P(Determinism, TwoRunsGiveTheSameBitsWhateverTheTiming) {
  options_.optimizer = Adam{.lr = 0.01};
  const std::vector<Batch> stream = float_images(16);
  const State first = trained(noisy_net(), kFourChunks, options_, stream);
  EXPECT_TRUE(identical(trained(noisy_net(), kFourChunks, options_, stream), first));
  options_.max_in_flight = 1;
  EXPECT_TRUE(identical(trained(noisy_net(), kFourChunks, options_, stream), first));
  options_.seed = 1;
  EXPECT_FALSE(near(trained(noisy_net(), kFourChunks, options_, stream), first, 1e-4));
}

TEST_P(Determinism, RecomputationKeepsMasksAndStatistics) {
  const std::vector<Batch> stream = float_images(10);
  const State kept = trained(noisy_net(), kFourChunks, options_, stream);
  options_.recompute = true;
  EXPECT_TRUE(identical(trained(noisy_net(), kFourChunks, options_, stream), kept));
}

TEST_P(Determinism, EvaluatingPredictingAndReadingWeightsLeaveNoTrace) {
  const std::vector<Batch> stream = float_images(10);
  const Net net = noisy_net();
  Pipeline pipeline(net, plan_for(options_, kFourChunks), options_);
  for (const auto& [input, target] : stream) {
    pipeline.evaluate(input, target);
    pipeline.push(input, target);
    pipeline.push(input);
    pipeline.weights();
  }
  pipeline.drain();
  const State watched = net.state();
  EXPECT_TRUE(identical(watched, trained(noisy_net(), kFourChunks, options_, stream)));
}

TEST_P(Determinism, LeavesTheGlobalGeneratorAlone) {
  const std::vector<Batch> stream = float_images(3);
  noisy_net();
  const Tensor expected = at::rand({4});
  trained(noisy_net(), kFourChunks, options_, stream);
  EXPECT_TRUE(near(at::rand({4}), expected, 0));
}

TEST(Draws, DependOnNeitherTheCutNorTheExactSchedule) {
  const std::vector<Batch> stream = float_images(4);
  Options options = options_for("sequential");
  options.microbatches = 4;
  const State uncut = trained(noisy_net(), {12}, options, stream);
  for (const std::string& schedule : kSynchronous) {
    options.schedule = schedule;
    for (const int chunks : {1, 2, 4}) {
      EXPECT_TRUE(identical(trained(noisy_net(), even_balance(12, chunks), options, stream), uncut))
          << schedule << " in " << chunks;
    }
  }
}

TEST(Draws, DifferByLayerBatchAndMicrobatch) {
  const auto noise = [](const Tensor& x, const Tensors&) { return Tensors{at::randn_like(x)}; };
  const auto more = [](Tensors x, const Tensors&) {
    x.push_back(at::randn_like(x[0]));
    x.push_back(at::randn_like(x[0]));
    return x;
  };
  const Net net = Net().custom<Tensors, Tensor>(noise).custom<Tensors, Tensors>(more);
  Options options = options_for("gpipe");
  options.loss = [](const Value& output) { return output.tensors()[0].mean(); };
  Pipeline pipeline(net, {{1, 1}}, options);

  std::set<double> draws;
  for (const Batch& batch : vector_batches({4, 4, 4})) {
    pipeline.push(batch.input);
    const Result result = pipeline.pop(std::chrono::minutes(1)).value();
    for (const Tensor& output : result.outputs) {
      for (int microbatch = 0; microbatch < 4; ++microbatch) {
        draws.insert(output[microbatch][0].item<double>());
      }
    }
  }
  EXPECT_EQ(draws.size(), 3 * 3 * 4);
}

TEST(Draws, KeepTheMeanOfTheDropoutThatStandsInForCudas) {
  const Net net =
      Net().map([](const Tensor& x) { return std::get<0>(at::native_dropout(x, 0.25, true)); });
  Pipeline pipeline(net, {{1}}, {.devices = {"cpu"}});
  const Tensor output = pipeline.evaluate(at::rand({100, 100}, at::kDouble).fill_(3), {}).output;
  EXPECT_DOUBLE_EQ(output.max().item<double>(), 4);
  EXPECT_NEAR(output.mean().item<double>(), 3, 0.1);
}

TEST(Draws, AttentionKeepsItsMeaningAndItsDropoutFollowsTheSeed) {
  const Tensor input = at::rand({2, 1, 5, 4}, at::kDouble);
  const Tensor mask = at::rand({5, 5}).ge(0).tril();
  const auto attend = [&](double dropout, std::uint64_t seed) {
    const Net net = Net().map(
        [&](const Tensor& x) { return at::scaled_dot_product_attention(x, x, x, mask, dropout); });
    return Pipeline(net, {{1}}, {.devices = {"cpu"}, .seed = seed}).evaluate(input, {}).output;
  };
  const Tensor plain = at::scaled_dot_product_attention(input, input, input, mask);
  EXPECT_TRUE(near(attend(0, 0), plain));
  EXPECT_TRUE(near(attend(1e-12, 0), plain));
  EXPECT_TRUE(near(attend(0.5, 0), attend(0.5, 0), 0));
  EXPECT_FALSE(near(attend(0.5, 0), attend(0.5, 1)));
}

TEST(Evaluation, UsesEachStagesCurrentUnpredictedWeights) {
  const std::vector<int> balance{2, 2, 1};
  const std::vector<Batch> stream = vector_batches(std::vector(9, 4));
  const Options options = options_for("online");
  const Net net = mlp();
  Pipeline pipeline(net, {balance}, options);
  for (const auto& [input, target] : stream) {
    pipeline.push(input, target);
  }
  const Result result = pipeline.evaluate(stream[0].input, stream[0].target);

  // Stage s has made as many updates as there were batches, less its delay.
  const Net expected = mlp();
  for (const auto& [layer, delay] : {std::pair{0, 4}, {2, 2}, {4, 0}}) {
    const Net past = mlp();
    Reference(past, balance, options).train({stream.begin(), stream.end() - delay});
    for (const int i : {0, 1}) {
      expected.parameters(layer)[i].variable_data().copy_(past.parameters(layer)[i].detach());
    }
  }
  const Value output = expected.forward(stream[0].input);
  EXPECT_TRUE(near(result.output, output.tensor()));
  EXPECT_NEAR(result.loss, cross_entropy(output, stream[0].target).item<double>(), kExact);
  EXPECT_TRUE(near(pipeline.weights(), expected.state()));
}

TEST(Evaluation, SwitchesAModuleThatSeveralStagesShare) {
  const auto make = [] {
    return Net().dropout(0.5).linear(kWidth, kWidth).again(0).linear(kWidth, kClasses).again(0);
  };
  const std::vector<Batch> stream = vector_batches(std::vector(20, 4));
  const Options options = options_for("online");
  const Net net = make();
  Pipeline pipeline(net, {{2, 2, 1}}, options);
  for (const auto& [input, target] : stream) {
    pipeline.push(input, target);
    EXPECT_TRUE(pipeline.evaluate(input, target).output.ne(0).all().item<bool>());
  }
  pipeline.drain();
  EXPECT_TRUE(net.is_training(0));
  const State watched = net.state();
  EXPECT_TRUE(identical(watched, trained(make(), {2, 2, 1}, options, stream)));
}

}  // namespace
}  // namespace millrace::test
