// What is compiled, what that spares, and what must not change because of it.

#include <millrace/error.h>

#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/tensor.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/custom_function.h>

#include <atomic>

#include "partition/measure/watched_allocator.h"
#include "runtime/kernels/own_kernels.h"
#include "tests/support/checks.h"

namespace millrace::test {
namespace {

using testing::HasSubstr;

class Compiled : public testing::Test {
 protected:
  void SetUp() override {
    if (!OwnKernels::available()) {
      GTEST_SKIP() << "There are no kernels for this processor";
    }
  }

  static Model all_static(const Net& net) {
    std::vector<Layer> layers = flatten(net);
    for (Layer& layer : layers) {
      layer.is_static = true;
    }
    return Model(layers);
  }

  /// Trains one `make()` as static layers and one eagerly, in float64, and expects the same.
  std::vector<StageStats> expect_as_eager(const std::function<Net()>& make,
                                          const std::vector<int>& balance,
                                          const std::vector<Batch>& stream) {
    const Net net = make();
    Pipeline pipeline(all_static(net), plan_for(options_, balance), options_);
    train(pipeline, stream);
    Options eager = options_;
    eager.compile = false;
    EXPECT_TRUE(near(net.state(), trained(make(), balance, eager, stream)));
    return pipeline.stats().stages;
  }

  static Net convolutions(int depth) {
    Net net = Net(at::kFloat).conv(2, 16);
    for (int block = 0; block < depth; ++block) {
      net.batch_norm(16).relu_in_place().conv(16, 16);
    }
    return net.flatten().linear(16 * 4 * 4, 32).relu_in_place().linear(32, kClasses);
  }

  Options options_ = options_for("1f1b");
};

TEST_F(Compiled, IsTheDefaultOnlyForLayersThatAreKnownToBeStatic) {
  int calls = 0;
  const Net net = mlp(2).map([&](const Tensor& x) { return x.mul(++calls); });
  Pipeline pipeline(net, plan_for(options_, {2, 2}), options_);
  train(pipeline, vector_batches({8, 8, 8}));
  const std::vector<StageStats> stages = pipeline.stats().stages;
  EXPECT_EQ(stages[0].compiled_passes, 12);
  EXPECT_EQ(stages[0].compile_obstacle, "");
  EXPECT_EQ(stages[1].compiled_passes, 0);
  EXPECT_THAT(stages[1].compile_obstacle, HasSubstr("layer '3' is not known"));
  EXPECT_EQ(calls, 12);
}

TEST_F(Compiled, CanBeTurnedOff) {
  options_.compile = false;
  Pipeline pipeline(mlp(), plan_for(options_, {5}), options_);
  train(pipeline, vector_batches({8}));
  EXPECT_EQ(pipeline.stats().stages[0].compiled_passes, 0);
  EXPECT_THAT(pipeline.stats().stages[0].compile_obstacle, HasSubstr("options"));
}

TEST_F(Compiled, CallsAParametersHookForEachMicrobatch) {
  const Net net = mlp();
  Pipeline pipeline(net, plan_for(options_, {5}), options_);
  train(pipeline, vector_batches({8}));
  int calls = 0;
  net.parameters().front().register_hook([&](const Tensor&) { ++calls; });
  train(pipeline, vector_batches({8, 8}));
  EXPECT_EQ(calls, 8);
  EXPECT_THAT(pipeline.stats().stages[0].compile_obstacle, HasSubstr("'0.weight' has a hook"));
}

TEST_F(Compiled, DispatchesAndAllocatesNothingForALayer) {
  static std::atomic<int> operators;
  const auto costs_of_a_step = [&](int depth) {
    const Net net = convolutions(depth);
    options_.optimizer = Adam{};
    Pipeline pipeline(net, {.balance = {net.size()}, .channels_last = true}, options_);
    const auto step = [&, batch = image_batch(8, at::kFloat)] {
      pipeline.push(batch.input, batch.target);
      pipeline.weights();
    };
    const auto reading = [&] { pipeline.weights(); };
    const auto costs_of = [](const std::function<void()>& work) {
      int allocations = operators = 0;
      const WatchedAllocator watched([&](const void*, std::size_t) { ++allocations; }, nullptr);
      const at::CallbackHandle counting = at::addGlobalCallback(at::RecordFunctionCallback(
          [](const at::RecordFunction&) -> std::unique_ptr<at::ObserverContext> {
            ++operators;
            return nullptr;
          }));
      work();
      at::removeCallback(counting);
      return std::pair(operators.load(), allocations);
    };
    step();
    const auto with_reading = costs_of(step);
    const auto of_reading = costs_of(reading);
    return std::pair(with_reading.first - of_reading.first,
                     with_reading.second - of_reading.second);
  };
  EXPECT_EQ(costs_of_a_step(6), costs_of_a_step(1));
  options_.compile = false;
  EXPECT_GT(costs_of_a_step(6).second, costs_of_a_step(1).second + 50);
}

TEST_F(Compiled, TakesNoMoreMemoryThanEagerStages) {
  const std::vector<Batch> stream(4, image_batch(512, at::kFloat));
  for (const char* schedule : {"online", "gpipe", "zero-bubble"}) {
    const auto peak = [&](bool compiles) {
      Options options = options_for(schedule);
      options.compile = compiles;
      options.max_in_flight = 1;
      const Net net = convolutions(8);
      return static_cast<double>(peak_bytes([&] {
        Pipeline pipeline(net, {.balance = {net.size()}, .channels_last = true}, options);
        train(pipeline, stream);
      }));
    };
    // The trial pass is an eager one, on a copy of the input.
    EXPECT_LE(peak(true), 1.02 * peak(false)) << schedule;
  }
}

TEST_F(Compiled, RunsEagerlyWhatAReplayWouldGetWrongAndSaysWhy) {
  using Body = std::function<Tensor(Tensor, const Tensors&)>;
  const std::vector<std::pair<Body, std::string>> cases{
      {[](Tensor x, const Tensors&) { return x.div(x.abs().max().item<double>()); },
       "in layer '3', aten::_local_scalar_dense gives a tensor's value to the host"},
      {[](Tensor x, const Tensors&) { return x.add(x.masked_select(x.gt(0)).sum()); },
       "depends on a tensor's values"},
      {[](Tensor x, const Tensors&) { return x.add(at::tensor({1.0, 2.0, 3.0, 4.0, 5.0})); },
       "by the host"},
      {[](Tensor x, const Tensors& w) { return x.mul(w[0].detach().mul_(0.5).clone()); },
       "changes a parameter"}};
  for (const auto& [body, reason] : cases) {
    const auto make = [&, layer = body] {
      return mlp(2).custom<Tensor, Tensor>(layer, {{kClasses}});
    };
    const std::vector<StageStats> stages = expect_as_eager(make, {2, 2}, vector_batches({8, 8}));
    EXPECT_EQ(stages[1].compiled_passes, 0);
    EXPECT_THAT(stages[1].compile_obstacle, HasSubstr(reason));
  }
}

TEST_F(Compiled, SeesWhatTheUserChangesAfterADrain) {
  const auto state_under = [&](bool compiles) {
    double factor = 1;
    Tensor offset = at::ones({kClasses}, at::kDouble);
    bool detaches = false;
    const Net net = conv_net().map(
        [&](const Tensor& x) { return x.mul(factor).mul(offset).add(detaches ? x.detach() : x); });
    options_.compile = compiles;
    Pipeline pipeline(all_static(net), plan_for(options_, {4, 7}), options_);
    const std::vector<std::function<void()>> changes{
        [] {},
        [&] { factor = 1 + 1e-6; },
        [&] { offset.mul_(2); },
        [&] { detaches = true; },
        [&] { offset = offset.add(1); },
        [&] { net.set_training(1, false); },
        [&] { net.parameters(0, 1).front().set_requires_grad(false); },
        [&] { net.parameters(0, 1).front().set_requires_grad(true); }};
    for (const auto& change : changes) {
      change();
      train(pipeline, image_batches({8, 8}));
    }
    EXPECT_EQ(pipeline.stats().stages[1].compile_obstacle.empty(), compiles);
    return net.state();
  };
  EXPECT_TRUE(near(state_under(true), state_under(false), 1e-12));
}

struct ScaledGradient : torch::autograd::Function<ScaledGradient> {
  static inline double factor = 1;

  static Tensor forward(torch::autograd::AutogradContext* /*context*/, const Tensor& x) {
    return x;
  }
  static Tensors backward(torch::autograd::AutogradContext* /*context*/, Tensors gradients) {
    return {std::move(gradients.front()).mul(factor)};
  }
};

TEST_F(Compiled, SeesAChangeToABackwardPassAlone) {
  const auto state_under = [&](bool compiles) {
    const Net net = mlp().map([](const Tensor& x) { return ScaledGradient::apply(x); });
    options_.compile = compiles;
    Pipeline pipeline(all_static(net), plan_for(options_, {6}), options_);
    for (const double factor : {1.0, -0.5}) {
      ScaledGradient::factor = factor;
      train(pipeline, vector_batches({8}));
    }
    EXPECT_EQ(pipeline.stats().stages[0].compile_obstacle.empty(), compiles);
    return net.state();
  };
  EXPECT_TRUE(near(state_under(true), state_under(false)));
}

TEST_F(Compiled, ReadsABufferWithGapsRightly) {
  const Tensor mask = at::randn({kWidth, 2 * kWidth}).narrow(1, 0, kWidth);
  const Layer layer{.name = "masked",
                    .forward = [=](const Value& x) { return Value(x.tensor().mm(mask)); },
                    .buffers = {{"mask", mask}},
                    .is_static = true};
  Pipeline pipeline(Model({layer}), {.balance = {1}}, {.devices = {"cpu"}});
  const Tensor input = at::randn({3, kWidth});
  pipeline.push(input);
  pipeline.drain();
  EXPECT_TRUE(near(pipeline.try_pop().value().outputs.front(), input.mm(mask), 1e-5));
}

TEST_F(Compiled, AddsUpTheGradientsOfAWeightInSeveralSums) {
  const auto state_under = [&](bool compiles) {
    const Net net = Net(at::kFloat)
                        .custom<Tensor, Tensor>(
                            [](Tensor x, const Tensors& w) {
                              const Tensor twice = w[0].add(w[0]);
                              const Tensor row = x.select(0, 0);
                              return row.mul(twice)
                                  .add(row.tanh().mul(twice))
                                  .mul(row.sum().mean(0))
                                  .unsqueeze(0);
                            },
                            {{kWidth}});
    options_.compile = compiles;
    Pipeline pipeline(all_static(net), plan_for(options_, {1}), options_);
    train(pipeline, {vector_batch(4, at::kFloat)});
    EXPECT_EQ(pipeline.stats().stages[0].compile_obstacle.empty(), compiles);
    return net.state();
  };
  EXPECT_TRUE(near(state_under(true), state_under(false), 1e-6));
}

TEST_F(Compiled, TakesNoGradientThroughAnOutputThatIsNotUsed) {
  options_.optimizer = SGD{.lr = 0.1, .weight_decay = 0.1};
  const auto make = [] {
    return mlp(2)
        .custom<Tensors, Tensor>(
            [](Tensor x, const Tensors& w) { return Tensors{x.mul(2), x.mul(0).mul(w[0]).sqrt()}; },
            {{kClasses}})
        .custom<Tensor, Tensors>([](Tensors both, const Tensors&) { return std::move(both[0]); });
  };
  EXPECT_EQ(expect_as_eager(make, {4, 1}, vector_batches({8, 8}))[0].compile_obstacle, "");
}

TEST_F(Compiled, GivesALossOfItsOwnTheParametersAndCallsItEachTime) {
  const auto state_under = [&](bool compiles) {
    const Net net = mlp();
    options_.compile = compiles;
    options_.loss = {
        [calls = 0, weight = net.parameters().back()](const Tensor& x, const Tensor& y) mutable {
          return at::cross_entropy_loss(x, y).add(weight.square().sum(), ++calls);
        },
        count_rows};
    Pipeline pipeline(net, plan_for(options_, {2, 3}), options_);
    train(pipeline, vector_batches({8, 8}));
    EXPECT_EQ(pipeline.stats().stages[1].compiled_passes > 0, compiles);
    return net.state();
  };
  EXPECT_TRUE(near(state_under(true), state_under(false)));
}

TEST_F(Compiled, StopsCompilingAfterManyShapes) {
  options_.microbatches = 1;
  std::vector<int> rows;
  for (int count = 1; count <= 70; ++count) {
    rows.insert(rows.end(), {count, 1});
  }
  const StageStats stage = expect_as_eager([] { return mlp(); }, {5}, vector_batches(rows)).front();
  EXPECT_EQ(stage.compiled_passes, 64 + 70);
  EXPECT_THAT(stage.compile_obstacle, HasSubstr("more than 64 shapes"));
}

TEST_F(Compiled, NamesTheLayerOrTheLossThatFailsOnALaterBatch) {
  const auto fail_on = [&](const std::function<void(const Batch&)>& spoil) {
    const Net net = tied_net();
    Pipeline pipeline(all_static(net), plan_for(options_, {3, 3}), options_);
    const Batch bad = token_batch(4);
    spoil(bad);
    train(pipeline, {token_batch(4), bad});
  };
  EXPECT_THAT([&] { fail_on([](const Batch& batch) { batch.input.tensor().fill_(99); }); },
              throws<StageError>("stage 0, layer '0', failed in forward: index out of range"));
  EXPECT_THAT([&] { fail_on([](const Batch& batch) { batch.target.tensor().fill_(99); }); },
              throws<StageError>("the loss failed: Target 99 is out of bounds"));
}

TEST_F(Compiled, RefusesAnOutputThatTheNextStageHasOverwritten) {
  const Net net =
      Net().linear(kWidth, kClasses).tanh().map([](const Tensor& x) { return x.mul_(2); });
  Pipeline pipeline(net, plan_for(options_, {2, 1}), options_);
  EXPECT_THAT([&] { train(pipeline, vector_batches({4})); },
              throws<StageError>("layer '1', failed in backward: a tensor that its backward pass "
                                 "needs has been modified by an inplace operation"));
}

TEST_F(Compiled, UpdatesAnEmbeddingWithUnusedRowsAsLibtorchDoes) {
  std::vector<Batch> stream;
  for (const int tokens : {2, 5, 1, 1, 8, 3}) {
    stream.push_back({at::randint(tokens, {4}, at::kLong), at::randint(kClasses, {4}, at::kLong)});
  }
  for (const Optimizer& optimizer : {Optimizer(Adam{.lr = 0.01}), Optimizer(AdamW{.lr = 0.01})}) {
    const auto state_under = [&](bool own_kernels) {
      Options options = options_for("online");
      options.optimizer = optimizer;
      options.own_kernels = own_kernels;
      return trained(Net(at::kFloat).embedding(10, 32).linear(32, kClasses), {1, 1}, options,
                     stream);
    };
    EXPECT_TRUE(near(state_under(true), state_under(false), 5e-6));
  }
}

TEST_F(Compiled, UpdatesAndPredictsAsLibtorchDoes) {
  const std::vector<Optimizer> optimizers{Adam{.lr = 0.01, .weight_decay = 0.1},
                                          AdamW{.lr = 0.01, .weight_decay = 0.1}, SGD{.lr = 0.1},
                                          SGD{.lr = 0.05, .momentum = 0.9, .weight_decay = 0.01},
                                          SGD{.lr = 0.05, .momentum = 0.9, .nesterov = true}};
  const std::vector<Batch> stream =
      batches(std::vector(8, 8), [](int rows) { return vector_batch(rows, at::kFloat); });
  for (const Optimizer& optimizer : optimizers) {
    for (const int microbatches : {1, 4}) {
      Options options = options_for("online");
      options.optimizer = optimizer;
      options.microbatches = microbatches;
      options.clip_norm = microbatches > 1 ? 0.5 : 0;
      const State own = trained(mlp(4, at::kFloat), {2, 2, 3}, options, stream);
      options.own_kernels = false;
      EXPECT_TRUE(near(own, trained(mlp(4, at::kFloat), {2, 2, 3}, options, stream), 5e-6))
          << optimizer.index() << ", " << microbatches << " micro-batches";
    }
  }
}

}  // namespace
}  // namespace millrace::test
