// The calls of a Pipeline, as its header promises them.

#include <millrace/error.h>

#include <ATen/Parallel.h>
#include <ATen/ops/rand.h>
#include <c10/core/InferenceMode.h>

#include <atomic>
#include <cmath>
#include <future>
#include <latch>
#include <semaphore>
#include <thread>

#include "tests/support/checks.h"
#include "tests/support/reference.h"

namespace millrace::test {
namespace {

constexpr std::chrono::minutes kPopTimeout{1};

using Calls = PerSchedule;
INSTANTIATE_TEST_SUITE_P(All, Calls, testing::ValuesIn(kPipelined), name_of_schedule);

TEST_P(Calls, AResultNeedsNoFurtherPush) {
  const Net net = mlp();
  Pipeline pipeline(net, plan_for(options_, {1, 1, 2, 1}), options_);
  std::int64_t pushed = 0;
  for (const auto& [input, target] : vector_batches(std::vector(12, 4))) {
    const bool labelled = pushed % 3 != 1;
    ASSERT_EQ(pipeline.push(input, labelled ? target : Value()), pushed);
    const Result result = pipeline.pop(kPopTimeout).value();
    EXPECT_EQ(result.index, pushed++);
    EXPECT_EQ(result.outcome, labelled ? Result::Outcome::trained : Result::Outcome::predicted);
    EXPECT_EQ(std::isnan(result.loss), !labelled);
    EXPECT_EQ(result.output.sizes(), at::IntArrayRef({4, kClasses}));
    EXPECT_FALSE(result.output.requires_grad());
  }
  EXPECT_FALSE(pipeline.try_pop());
  EXPECT_THAT(pipeline.stats(), testing::FieldsAre(12, 12, 8, 0, 0.05, testing::_));
}

TEST_P(Calls, TheCallerMayOverwriteInputsAndResultsAtOnce) {
  const auto make = [] { return mlp().map([](const Tensor& x) { return x.log_softmax(1); }); };
  const std::vector<Batch> stream = vector_batches(std::vector(12, 4));
  const Batch reused = vector_batch(4);
  const Net net = make();
  Pipeline pipeline(net, plan_for(options_, {1, 1, 2, 2}), options_);
  for (const auto& [input, target] : stream) {
    const c10::InferenceMode callers_mode;
    pipeline.push(reused.input.tensor().copy_(input.tensor()),
                  reused.target.tensor().copy_(target.tensor()));
    reused.input.tensor().fill_(NAN);
    while (const auto result = pipeline.try_pop()) {
      result->output.fill_(NAN);
    }
  }
  pipeline.drain();
  const State state = net.state();
  EXPECT_TRUE(identical(state, trained(make(), {1, 1, 2, 2}, options_, stream)));
}

TEST_P(Calls, ARejectedPushChangesNothing) {
  const std::vector<Batch> stream = vector_batches(std::vector(8, 4));
  const Net net = mlp();
  Pipeline pipeline(net, plan_for(options_, {1, 1, 2, 1}), options_);
  for (const Batch& batch : stream) {
    const Tensor x = batch.input.tensor();
    const Tensor y = batch.target.tensor();
    EXPECT_THAT([&] { pipeline.push(Tensor(), y); }, throws<InvalidArgument>("no samples"));
    EXPECT_THAT([&] { pipeline.push(x.narrow(0, 0, 0), y); },
                throws<InvalidArgument>("no samples"));
    EXPECT_THAT([&] { pipeline.push(x, y.narrow(0, 0, 3)); }, throws<InvalidArgument>("[3]"));
    EXPECT_THAT([&] { pipeline.push(x.to_sparse(), y); }, throws<InvalidArgument>("dense"));
    EXPECT_THROW(pipeline.evaluate({batch, {x, y.narrow(0, 0, 3)}}), InvalidArgument);
    pipeline.push(x, y);
  }
  pipeline.drain();
  EXPECT_EQ(pipeline.stats().pushed, 8);
  const State state = net.state();
  EXPECT_TRUE(identical(state, trained(mlp(), {1, 1, 2, 1}, options_, stream)));
}

TEST_P(Calls, WithoutALossItInfersInEvalMode) {
  const Net net = conv_net();
  const Net plain = conv_net();
  plain.set_training(false);
  options_.loss = {};
  Pipeline pipeline(net, plan_for(options_, {2, 3, 3, 2}), options_);
  const std::vector<Batch> stream = image_batches({1, 5, 8, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2});
  for (const Batch& batch : stream) {
    pipeline.push(batch.input);
  }
  for (const Batch& batch : stream) {
    EXPECT_TRUE(
        near(pipeline.pop(kPopTimeout).value().output, plain.forward(batch.input).tensor()));
  }
  EXPECT_THAT([&] { pipeline.push(stream[0].input, stream[0].target); },
              throws<InvalidArgument>("no loss"));
  pipeline.drain();
  EXPECT_TRUE(identical(net.state(), plain.state()));
  EXPECT_TRUE(net.is_training(1));
}

TEST_P(Calls, ASubmoduleInEvalModeStaysSo) {
  const auto make = [] {
    const Net net = conv_net();
    net.set_training(4, false);
    return net;
  };
  const std::vector<Batch> stream = image_batches(std::vector(9, 4));
  EXPECT_TRUE(follows_its_rule(make, {2, 3, 3, 2}, options_, stream));

  const Net net = make();
  Pipeline pipeline(net, plan_for(options_, {2, 3, 3, 2}), options_);
  pipeline.evaluate(stream);
  EXPECT_TRUE(net.is_training(1));
  EXPECT_FALSE(net.is_training(4));
}

TEST_P(Calls, AfterADrainTheNetIsTheUsersToChange) {
  const std::vector<int> balance{1, 1, 2, 1};
  const std::vector<Batch> stream = vector_batches(std::vector(9, 4));
  const Net net = mlp();
  const Net plain = mlp();
  Pipeline pipeline(net, plan_for(options_, balance), options_);
  Reference reference(plain, balance, options_);
  for (const bool trainable : {false, true}) {
    for (const Net& each : {net, plain}) {
      each.parameters()[0].set_requires_grad(trainable);
      each.parameters()[2].set_data(each.parameters()[2].detach().mul(0.5));
    }
    train(pipeline, stream);
    reference.train(stream);
    EXPECT_TRUE(near(net.state(), plain.state()));
  }
}

TEST_P(Calls, EveryStageComputesInBfloat16) {
  std::atomic<int> in_bfloat16 = 0;
  std::atomic<int> calls = 0;
  const auto watch = [&](const Tensor& x) {
    ++calls;
    in_bfloat16 += x.scalar_type() == at::kBFloat16 ? 1 : 0;
    return x.to(at::kFloat);
  };
  const auto make = [&] {
    Net net(at::kFloat);
    for (int chunk = 0; chunk < 4; ++chunk) {
      net.linear(kWidth, chunk < 3 ? kWidth : kClasses).map(watch);
    }
    return net;
  };
  const std::vector<Batch> stream =
      batches(std::vector(12, 4), [](int rows) { return vector_batch(rows, at::kFloat); });
  const State in_float32 = trained(make(), {2, 2, 2, 2}, options_, stream);
  EXPECT_EQ(in_bfloat16, 0);

  calls = 0;
  options_.autocast_bfloat16 = true;
  options_.recompute = true;
  const State state = trained(make(), {2, 2, 2, 2}, options_, stream);
  EXPECT_GE(calls, 4 * 12);
  EXPECT_EQ(in_bfloat16, calls);
  EXPECT_EQ(state.at("0.weight").scalar_type(), at::kFloat);
  EXPECT_TRUE(near(state, in_float32, 0.02));
}

TEST(Pipeline, RunsItsStagesAtTheSameTime) {
  // Each stage waits inside a forward pass for all the others: only threads get past that.
  constexpr int kStages = 3;
  std::latch all_inside(kStages);
  Net net;
  for (int stage = 0; stage < kStages; ++stage) {
    net.map([&all_inside, before = kStages - 1 - stage](const Tensor& x) mutable {
      if (before-- == 0) {
        all_inside.arrive_and_wait();
      }
      return x;
    });
  }
  Pipeline pipeline(net, {std::vector(kStages, 1)}, options_for("online"));
  EXPECT_EQ(train(pipeline, vector_batches(std::vector(kStages, 1))).size(), kStages);
}

TEST(Pipeline, TryPushRefusesWhenFull) {
  std::counting_semaphore<> gate(0);
  const Net net = mlp().map([&](const Tensor& x) {
    gate.acquire();
    return x;
  });
  Options options = options_for("online");
  options.max_in_flight = 3;
  Pipeline pipeline(net, {{3, 3}}, options);
  const auto [input, target] = vector_batch(2);
  for (std::int64_t index = 0; index < 3; ++index) {
    EXPECT_EQ(pipeline.try_push(input, target), index);
  }
  EXPECT_EQ(pipeline.try_push(input, target), std::nullopt);
  EXPECT_FALSE(pipeline.pop(std::chrono::milliseconds(1)));
  gate.release(4);
  EXPECT_EQ(pipeline.push(input, target), 3);
  pipeline.drain();
}

TEST(Pipeline, TryPushDoesNotWaitToSwitchASharedModulesMode) {
  std::counting_semaphore<> gate(0);
  const Net net = mlp().again(1).map([&](const Tensor& x) {
    gate.acquire();
    return x;
  });
  Pipeline pipeline(net, {{3, 4}}, options_for("online"));
  const auto [input, target] = vector_batch(2);
  EXPECT_EQ(pipeline.try_push(input, target), 0);
  EXPECT_EQ(pipeline.try_push(input, target), 1);
  EXPECT_EQ(pipeline.try_push(input), std::nullopt);
  gate.release(2);
  pipeline.drain();
}

TEST(Pipeline, AnotherThreadPopsInOrder) {
  const std::vector<Batch> stream = vector_batches(std::vector(200, 2));
  const Net net = mlp();
  Pipeline pipeline(net, {{2, 2, 1}}, options_for("online"));
  auto popper = std::async(std::launch::async, [&] {
    std::int64_t next = 0;
    while (next < 200 && pipeline.pop(std::chrono::nanoseconds::max()).value().index == next) {
      ++next;
    }
    return next;
  });
  for (const auto& [input, target] : stream) {
    pipeline.push(input, target);
  }
  EXPECT_EQ(popper.get(), 200);
}

TEST(Pipeline, CopiesLargeInputsWholeInEitherLayout) {
  const Net net = Net().map([](const Tensor& x) { return x; });
  for (const bool channels_last : {false, true}) {
    Pipeline pipeline(net, {.balance = {1}, .channels_last = channels_last}, {.devices = {"cpu"}});
    for (const Tensor& input : {at::rand({37, 3, 33, 31}), at::rand({1, 1, 301, 299}),
                                at::rand({9, 70, 70, 5}).transpose(1, 3), at::rand({100'003})}) {
      EXPECT_TRUE(near(pipeline.evaluate(input, {}).output, input, 0));
    }
  }
}

TEST(Pipeline, RefusesAParameterThatNoLongerFitsItsOptimizerState) {
  const std::vector<Batch> stream = vector_batches({4, 4});
  const Net net = mlp();
  Pipeline pipeline(net, {{2, 3}}, options_for("online"));
  train(pipeline, stream);
  const Tensor bias = net.parameters().back();
  const Tensor original = bias.detach();
  for (const Tensor& other : {original.repeat({2}), original.to(at::kFloat)}) {
    bias.set_data(other);
    EXPECT_THAT([&] { train(pipeline, stream); }, throws<InvalidArgument>("'4.bias' has changed"));
  }
  bias.set_data(original);
  EXPECT_EQ(train(pipeline, stream).size(), 2);
}

TEST(Pipeline, KeepsNoResultsIfToldSo) {
  Options options = options_for("online");
  options.keep_results = false;
  const Net net = mlp();
  Pipeline pipeline(net, {{2, 3}}, options);
  EXPECT_THAT(train(pipeline, vector_batches({4, 4, 4})), testing::IsEmpty());
  EXPECT_EQ(pipeline.stats().completed, 3);
}

TEST(Pipeline, SetLrAppliesFromTheNextPush) {
  const std::vector<Batch> stream = vector_batches(std::vector(10, 4));
  Options options = options_for("online");
  const Net net = mlp();
  Pipeline pipeline(net, {{2, 2, 1}}, options);
  for (std::size_t step = 0; step < stream.size(); ++step) {
    if (step == 6) {
      pipeline.set_lr(0.01);
    }
    pipeline.push(stream[step].input, stream[step].target);
  }
  pipeline.drain();
  EXPECT_THROW(pipeline.set_lr(-1), InvalidArgument);

  options.lr_schedule = [](std::int64_t step) { return step < 6 ? 1 : 0.2; };
  const Net plain = mlp();
  Reference(plain, {2, 2, 1}, options).train(stream);
  EXPECT_TRUE(near(net.state(), plain.state()));
}

TEST(Pipeline, TakesTheUsersOwnOptimizer) {
  const std::vector<Batch> stream = image_batches(std::vector(9, 4));
  Options options = options_for("online");
  const State built_in = trained(conv_net(), {3, 4, 3}, options, stream);
  const auto momentum = [](const ParameterUpdate& u) {
    const Tensor gradient = u.gradient.add(u.weight, u.weight_decay);
    u.state["v"] = u.step == 1 ? gradient : u.state["v"].mul(0.9).add(gradient);
    u.weight.sub_(u.state["v"], u.lr);
  };
  options.optimizer = CustomOptimizer{.lr = 0.05, .update = momentum, .weight_decay = 0.01};
  EXPECT_TRUE(near(trained(conv_net(), {3, 4, 3}, options, stream), built_in));
}

TEST(Pipeline, AppliesPerParameterOptions) {
  Options options = options_for("1f1b");
  options.loss = [](const Tensor& output) { return output.mul(0).sum(); };
  options.optimizer = SGD{.lr = 0.5, .weight_decay = 0.2};
  options.parameter_options = [](const std::string& name, const Tensor&) {
    return name.ends_with("bias") ? ParameterOptions{.weight_decay = 0}
                                  : ParameterOptions{.lr_scale = name == "4.weight" ? 3.0 : 1.0};
  };
  State expected = mlp().state();
  expected["0.weight"].mul_(0.9);
  expected["2.weight"].mul_(0.9);
  expected["4.weight"].mul_(0.7);
  const Batch unlabelled{vector_batch(4).input};
  EXPECT_TRUE(near(trained(mlp(), {2, 3}, options, {unlabelled}), expected));
}

TEST(Pipeline, GivesEachStageItsShareOfThreadsAndLeavesTheHostsAlone) {
  const int hosts = at::get_num_threads();
  std::atomic<int> in_stage = 0;
  const Net net = mlp().map([&](const Tensor& x) {
    in_stage = at::get_num_threads();
    return x;
  });
  Options options = options_for("online");
  options.threads = 2 * (hosts + 1);
  trained(net, {3, 3}, options, vector_batches({4}));
  EXPECT_EQ(in_stage, hosts + 1);
  EXPECT_EQ(at::get_num_threads(), hosts);
  EXPECT_EQ(std::async(std::launch::async, at::get_num_threads).get(), hosts);
}

}  // namespace
}  // namespace millrace::test
