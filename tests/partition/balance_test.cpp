#include <millrace/balance.h>
#include <millrace/error.h>

#include <ATen/ops/rand.h>

#include <thread>

#include "tests/support/checks.h"

namespace millrace::test {
namespace {

using testing::ElementsAre;

Options in_stages(int stages, const std::string& schedule = "online") {
  Options options = options_for(schedule);
  options.stages = stages;
  return options;
}

// Thousands of times the cost of the other layers, so that no noise can outweigh it.
void stall() { std::this_thread::sleep_for(std::chrono::milliseconds(100)); }

TEST(Balance, SeparatesLayersThatAreSlowForwardOrBackward) {
  const auto slow_forward = [](const Tensor& x) {
    stall();
    return x;
  };
  const auto slow_backward = [](const Tensor& x) {
    const Tensor y = x.mul(2);
    y.register_hook([](const Tensor&) { stall(); });
    return y;
  };
  const Net net = mlp().map(slow_forward).map(slow_backward).tanh();
  const Plan plan = balance(net, vector_batch(4), in_stages(2));
  EXPECT_THAT(plan.balance, ElementsAre(6, 2));
  EXPECT_THAT(plan.seconds, ElementsAre(testing::Ge(0.1), testing::Ge(0.1)));
  EXPECT_THAT(plan.devices, ElementsAre("cpu", "cpu"));
  EXPECT_EQ(plan.layers, layer_names(net));
}

TEST(Balance, LeavesNoTrace) {
  const auto make = [] { return conv_net(at::kFloat).dropout(0.5); };
  const Batch sample = image_batch(4, at::kFloat);
  const Tensor pixels = sample.input.tensor().clone();
  const State before = make().state();
  const Tensor next_draw = at::rand({3});

  const Net net = make();
  net.set_training(4, false);
  balance(net, sample, in_stages(4));
  EXPECT_TRUE(near(at::rand({3}), next_draw, 0));
  EXPECT_TRUE(identical(net.state(), before));
  EXPECT_TRUE(near(sample.input.tensor(), pixels, 0));
  EXPECT_TRUE(net.is_training(1));
  EXPECT_FALSE(net.is_training(4));
  for (const Tensor& parameter : net.parameters()) {
    EXPECT_FALSE(parameter.grad().defined());
    EXPECT_TRUE(parameter.is_contiguous());
  }
}

TEST(Balance, GivesAPlanThatRunsUnderEverySchedule) {
  for (const std::string& schedule : kPipelined) {
    const Options options = in_stages(3, schedule);
    const Plan plan = balance(conv_net(), image_batch(8), options);
    EXPECT_EQ(plan.stages(), 3);
    EXPECT_EQ(plan.chunks, schedule == "interleaved" ? 2 : 1);
    EXPECT_TRUE(follows_its_rule([] { return conv_net(); }, plan.balance, options,
                                 image_batches({8, 8, 8})));
  }
}

TEST(Balance, FillsInTheDefaults) {
  EXPECT_EQ(balance(mlp(), {vector_batch(4).input}, {.devices = {"cpu"}}).stages(), 2);
  EXPECT_THAT(balance(mlp(1), vector_batch(4), in_stages(0)).balance, ElementsAre(1));
  EXPECT_THAT(balance(mlp(), vector_batch(4), in_stages(0, "sequential")).balance, ElementsAre(5));
  Options given = in_stages(0);
  given.balance = {1, -1, 1};
  EXPECT_THAT(balance(mlp(), vector_batch(4), given).balance, ElementsAre(1, 3, 1));
}

TEST(Balance, KeepsTiedLayersTogetherOrRefusesBeforeProfiling) {
  int calls = 0;
  const auto count = [&](const Tensor& x) {
    ++calls;
    return x;
  };
  const Net net = Net().linear(kWidth, kWidth).map(count).again(0).linear(kWidth, kClasses);
  EXPECT_THAT([&] { balance(net, vector_batch(4), in_stages(3, "pipedream")); },
              throws<InvalidArgument>("'1f1b' can"));
  EXPECT_THAT([&] { balance(net, vector_batch(4), in_stages(5, "1f1b")); },
              throws<InvalidArgument>("at most 4 stages"));
  EXPECT_EQ(calls, 0);
  EXPECT_THAT(balance(net, vector_batch(4), in_stages(2, "pipedream")).balance, ElementsAre(3, 1));
  EXPECT_THAT(balance(net, vector_batch(4), in_stages(4, "1f1b")).balance, ElementsAre(1, 1, 1, 1));
}

TEST(Balance, ChoosesChannelsLastOnlyIfADryRunAllowsIt) {
  const auto layout_with = [](const std::function<Tensor(const Tensor&)>& flatten) {
    const Net net = Net(at::kFloat).conv(2, 3).map(flatten).linear(48, kClasses);
    return balance(net, image_batch(4, at::kFloat), in_stages(1)).channels_last;
  };
  EXPECT_TRUE(layout_with([](const Tensor& x) { return x.reshape({-1, 48}); }));
  EXPECT_FALSE(layout_with([](const Tensor& x) { return x.view({-1, 48}); }));
  // This one would not fail, but compute something else.
  EXPECT_FALSE(layout_with([](const Tensor& x) { return x.as_strided({4, 48}, {48, 1}); }));
}

TEST(Balance, KeepsTheLayoutThatAUsersOptimizerExpects) {
  Options options = in_stages(1);
  options.optimizer = CustomOptimizer{.update = [](const ParameterUpdate&) {}};
  EXPECT_FALSE(balance(conv_net(at::kFloat), image_batch(4, at::kFloat), options).channels_last);
}

TEST(Balance, FindsWhatWouldFailInTraining) {
  const Net net = Net()
                      .map([](const Tensor& x) { return x.view({-1, kWidth, 1, 1}); })
                      .batch_norm(kWidth)
                      .flatten();
  // In 4 chunks, the last has one sample.
  EXPECT_THAT([&] { balance(net, vector_batch(7), in_stages(1, "1f1b")); },
              throws<InvalidArgument>("shape [1, 6], in layer '1': Expected more than 1 value"));
  EXPECT_EQ(net.state().at("1.num_batches_tracked").item<int>(), 0);

  const Batch mislabelled{vector_batch(2).input, vector_batch(2).target.tensor().fill_(kClasses)};
  EXPECT_THAT([&] { balance(mlp(), mislabelled, in_stages(2)); },
              throws<InvalidArgument>("the loss failed: Target 5 is out of bounds"));
}

TEST(DryRun, RefusesALossThatWouldTrainWrongly) {
  Options options = options_for("1f1b");
  const Batch sample = vector_batches({16}).front();
  options.loss = [](const Tensor& output, const Tensor& /*target*/) {
    return output.square().sum();
  };
  EXPECT_THAT([&] { balance(mlp(), sample, options); }, throws<InvalidArgument>("no mean"));
  const Tensor scale = sample.input.tensor().sum().set_requires_grad(true);
  options.loss = [&](const Tensor& output) { return output.mul(scale).mean(); };
  EXPECT_THAT([&] { balance(mlp(), sample, options); }, throws<InvalidArgument>("learnable"));
}

}  // namespace
}  // namespace millrace::test
