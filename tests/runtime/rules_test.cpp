// Each schedule against its rule, as tests/support/reference.cpp writes it out.

#include "tests/support/checks.h"
#include "tests/support/reference.h"

namespace millrace::test {
namespace {

const std::vector<Optimizer> kOptimizers{
    SGD{.lr = 0.05}, SGD{.lr = 0.05, .momentum = 0.9, .weight_decay = 0.01},
    SGD{.lr = 0.05, .momentum = 0.5, .nesterov = true}, Adam{.lr = 0.01, .weight_decay = 0.01},
    AdamW{.lr = 0.01, .beta1 = 0.8, .beta2 = 0.9, .eps = 1e-6, .weight_decay = 0.1}};

Net make_conv_net() { return conv_net(); }
Net make_mlp() { return mlp(); }

using Rule = PerSchedule;
INSTANTIATE_TEST_SUITE_P(All, Rule, testing::ValuesIn(kPipelined), name_of_schedule);

TEST_P(Rule, HoldsWithEachOptimizerAndARateSchedule) {
  options_.lr_schedule = [](std::int64_t step) {
    return 1 / (1 + 0.2 * static_cast<double>(step));
  };
  for (const Optimizer& optimizer : kOptimizers) {
    options_.optimizer = optimizer;
    EXPECT_TRUE(
        follows_its_rule(make_conv_net, {2, 3, 3, 2}, options_, image_batches(std::vector(14, 8))));
  }
}

TEST_P(Rule, HoldsAtEveryCutOfANetWithInPlaceOperations) {
  const std::vector<Batch> stream = image_batches({4, 4, 4, 4, 4, 4});
  for (int cut = 1; cut < 10; ++cut) {
    EXPECT_TRUE(follows_its_rule(make_conv_net, {cut, 10 - cut}, options_, stream));
  }
  EXPECT_TRUE(follows_its_rule(make_conv_net, std::vector(10, 1), options_, stream));
}

TEST_P(Rule, HoldsWhenTheBatchSizeChanges) {
  EXPECT_TRUE(follows_its_rule(make_conv_net, {2, 3, 3, 2}, options_,
                               image_batches({8, 8, 8, 5, 8, 8, 8, 8, 3, 8, 8, 1})));
}

TEST_P(Rule, HoldsForStreamsShorterThanThePipeline) {
  for (int length = 0; length <= 3; ++length) {
    EXPECT_TRUE(follows_its_rule(make_mlp, {1, 1, 1, 1, 1}, options_,
                                 vector_batches(std::vector(length, 4))));
  }
}

TEST_P(Rule, StartsAnewAfterADrainButKeepsCountingTheRate) {
  options_.optimizer = Adam{.lr = 0.01};
  options_.lr_schedule = [](std::int64_t step) { return 1 - static_cast<double>(step) / 30; };
  const std::vector<int> balance{2, 3, 3, 2};
  const Net net = conv_net();
  const Net plain = conv_net();
  Pipeline pipeline(net, plan_for(options_, balance), options_);
  Reference reference(plain, balance, options_);
  for (const int length : {9, 2, 0, 10}) {
    const std::vector<Batch> stream = image_batches(std::vector(length, 4));
    train(pipeline, stream);
    reference.train(stream);
    EXPECT_TRUE(near(net.state(), plain.state())) << length;
  }
}

TEST_P(Rule, IsAPlainLoopOnOneStage) {
  const std::vector<Batch> stream = image_batches({8, 8, 8, 8, 3});
  options_.microbatches = 1;
  for (const Optimizer& optimizer : kOptimizers) {
    options_.optimizer = optimizer;
    Options sequential = options_;
    sequential.schedule = "sequential";
    const Net plain = conv_net();
    Reference(plain, {}, sequential).train(stream);
    EXPECT_TRUE(near(trained(conv_net(), {10}, options_, stream), plain.state()));
    EXPECT_TRUE(near(trained(conv_net(), {10}, sequential, stream), plain.state()));
  }
}

TEST_P(Rule, HoldsChannelsLast) {
  const std::vector<Batch> stream = image_batches(std::vector(10, 4));
  const std::vector<int> balance{1, 2, 2, 5};
  options_.optimizer = Adam{.lr = 0.01};
  Plan plan = plan_for(options_, balance);
  plan.channels_last = true;
  const Net net = conv_net();
  Pipeline pipeline(net, plan, options_);
  train(pipeline, stream);
  const Net plain = conv_net();
  Reference(plain, balance, options_).train(stream);
  EXPECT_TRUE(near(net.state(), plain.state()));
  EXPECT_TRUE(net.parameters().front().is_contiguous());
  pipeline.push(stream[0].input, stream[0].target);
  EXPECT_TRUE(pipeline.weights().at("0.weight").is_contiguous());
}

TEST_P(Rule, MovesEveryTrainableParameter) {
  options_.optimizer = SGD{.lr = 0.05};
  const State before = conv_net().state();
  for (const auto& [name, tensor] :
       trained(conv_net(), {2, 3, 3, 2}, options_, image_batches(std::vector(10, 4)))) {
    EXPECT_FALSE(near(tensor, before.at(name), 1e-6)) << name;
  }
}

TEST_P(Rule, HoldsWithEachStageFrozenInTurn) {
  const std::vector<int> balance{2, 1, 4, 3};  // The second is one ReLU.
  for (const auto& [first, end] : {std::pair{0, 2}, {3, 7}, {7, 10}, {0, 7}, {0, 10}}) {
    const auto make = [first, end] {
      const Net net = conv_net();
      for (const Tensor& parameter : net.parameters(first, end)) {
        parameter.set_requires_grad(false);
      }
      return net;
    };
    EXPECT_TRUE(follows_its_rule(make, balance, options_, image_batches(std::vector(9, 4))));
  }
}

TEST(ChannelsLast, ReachesTheLayers) {
  const Net net = Net().conv(2, 3);
  Pipeline pipeline(net, {.balance = {1}, .channels_last = true}, {.devices = {"cpu"}});
  EXPECT_EQ(pipeline.evaluate(image_batch(2).input, {}).output.stride(1), 1);
}

TEST(SixteenBitWeights, AreUpdatedInEveryElement) {
  for (const Optimizer& optimizer : kOptimizers) {
    Options options = options_for("sequential");
    options.optimizer = optimizer;
    options.loss = [](const Tensor& output) { return output.sum(); };
    const auto trained_in = [&](at::ScalarType type) {
      const Net net = Net(type).custom<Tensor, Tensor>(
          [](const Tensor& x, const Tensors& w) { return w[0].mul(x.size(0)); }, {{100}});
      net.parameters()[0].variable_data().fill_(0.25);
      return trained(net, {1}, options, std::vector<Batch>(3, {vector_batch(1).input}));
    };
    EXPECT_TRUE(near(trained_in(at::kBFloat16), trained_in(at::kDouble), 0.005));
  }
}

TEST(Rules, DifferFromEachOther) {
  std::vector<State> results;
  for (const char* schedule : {"online", "pipedream", "partime", "1f1b"}) {
    const State state =
        trained(mlp(), {2, 2, 1}, options_for(schedule), vector_batches(std::vector(10, 4)));
    for (const State& other : results) {
      EXPECT_FALSE(near(state, other, 1e-4)) << schedule;
    }
    results.push_back(state);
  }
}

using Accumulation = PerSchedule;
INSTANTIATE_TEST_SUITE_P(Exact, Accumulation, testing::ValuesIn(kSynchronous), name_of_schedule);

TEST_P(Accumulation, HoldsForAnyNumberOfStagesAndMicrobatchs) {
  const std::vector<Batch> stream = image_batches({11, 7});
  const int chunks = GetParam() == "interleaved" ? 2 : 1;
  for (int stages = 1; stages <= 5; ++stages) {
    for (options_.microbatches = 1; options_.microbatches <= 11; ++options_.microbatches) {
      ASSERT_TRUE(
          follows_its_rule(make_conv_net, even_balance(10, stages * chunks), options_, stream))
          << options_.microbatches << " microbatches";
    }
  }
}

TEST_P(Accumulation, HasTheWholeBatchsGradientAlsoWithIgnoredTargets) {
  std::vector<Batch> stream = vector_batches({24, 24, 24});
  stream[1].target.tensor().narrow(0, 5, 2).fill_(-100);
  // Whole micro-batches in which nothing counts.
  stream[2].target.tensor().narrow(0, 0, 13).fill_(-100);
  const Net plain = mlp();
  const std::vector<double> losses = Reference(plain, {}, options_for("sequential")).train(stream);

  for (const int microbatches : {1, 2, 3, 8}) {
    options_.microbatches = microbatches;
    const Net net = mlp();
    Pipeline pipeline(net, plan_for(options_, {1, 1, 2, 1}), options_);
    EXPECT_THAT(train(pipeline, stream), testing::Pointwise(testing::DoubleNear(kExact), losses));
    EXPECT_TRUE(near(net.state(), plain.state())) << microbatches;
  }
}

TEST_P(Accumulation, DropsNoSampleOfAShortBatch) {
  options_.microbatches = 6;
  const std::vector<Batch> stream = vector_batches({128, 80, 3, 128});
  EXPECT_TRUE(follows_its_rule(make_mlp, {1, 1, 2, 1}, options_, stream));

  options_.optimizer = SGD{.lr = 0};
  const Net net = mlp();
  Pipeline pipeline(net, plan_for(options_, {1, 1, 2, 1}), options_);
  for (const auto& [input, target] : stream) {
    pipeline.push(input, target);
    const Tensor output = pipeline.pop(std::chrono::minutes(1)).value().output;
    EXPECT_TRUE(near(output, mlp().forward(input).tensor()));
  }
}

TEST_P(Accumulation, ClipsByTheNormOfTheWholeModel) {
  // Two stages whose gradients are 3 and 4.
  const auto adds = [](double slope) {
    return [slope](const Tensor& x, const Tensors& w) { return x.add(w[0].mul(slope)); };
  };
  const Net net =
      Net().custom<Tensor, Tensor>(adds(3), {{1}}).custom<Tensor, Tensor>(adds(4), {{1}});
  const State before = net.state();
  options_.loss = [](const Tensor& output) { return output.mean(); };
  options_.optimizer = SGD{.lr = 1};
  options_.clip_norm = 1;
  const State after = trained(net, {1, 1}, options_, {{vector_batch(8).input}});
  EXPECT_TRUE(near(after.at("0.w0"), before.at("0.w0").sub(3 / (5 + 1e-6))));
  EXPECT_TRUE(near(after.at("1.w0"), before.at("1.w0").sub(4 / (5 + 1e-6))));
}

TEST_P(Accumulation, ClipsAsPlainTrainingDoes) {
  for (const double norm : {0.1, 100.0}) {
    options_.clip_norm = norm;
    EXPECT_TRUE(follows_its_rule(make_conv_net, {2, 1, 4, 3}, options_, image_batches({8, 8, 5})));
  }
}

TEST_P(Accumulation, SumsATiedWeightsGradientsAndCountsItOnceInTheNorm) {
  const std::vector<Batch> stream = batches({8, 8, 5, 8}, token_batch);
  for (const std::vector<int>& balance : {std::vector{6}, {3, 3}, {1, 4, 1}, {1, 2, 2, 1}}) {
    for (const Optimizer& optimizer : {kOptimizers[1], kOptimizers[4]}) {
      options_.optimizer = optimizer;
      for (const double norm : {0.0, 0.1}) {
        options_.clip_norm = norm;
        EXPECT_TRUE(follows_its_rule(tied_net, balance, options_, stream));
      }
    }
  }
}

TEST_P(Accumulation, TrainsOneModuleThatRunsInSeveralStages) {
  const auto make = [] {
    return Net().linear(kWidth, kWidth).tanh().again(0).again(1).again(0).linear(kWidth, kClasses);
  };
  for (const std::vector<int>& balance : {std::vector{6}, {1, 5}, std::vector(6, 1)}) {
    EXPECT_TRUE(follows_its_rule(make, balance, options_, vector_batches({8, 8, 8})));
  }
}

}  // namespace
}  // namespace millrace::test
