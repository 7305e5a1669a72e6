// Refusals before training, failures during it, and batches that are not finite.

#include <millrace/balance.h>
#include <millrace/error.h>

#include <cmath>

#include "tests/support/checks.h"
#include "tests/support/reference.h"

namespace millrace::test {
namespace {

auto refusal(const Net& net, const Plan& plan, const Options& options) {
  return [=] { const Pipeline pipeline(net, plan, options); };
}

TEST(Refusals, NameTheOptionAndWhatWouldWork) {
  const std::vector<std::pair<Options, std::string>> refused{
      {{.stages = 3}, "stages is 3"},
      {{.stages = -1}, "stages is -1"},
      {{.optimizer = Adam{.lr = NAN}}, "learning rate"},
      {{.optimizer = Adam{.beta2 = 1}}, "betas"},
      {{.optimizer = SGD{.nesterov = true}}, "momentum above 0"},
      {{.optimizer = CustomOptimizer{}}, "no update function"},
      {{.schedule = "2f2b"}, "zero-bubble"},
      {{.schedule = "sequential"}, "'1f1b' gives"},
      {{.devices = {"cuda:99"}}, "'cuda:99' is not here"},
      {{.devices = {"gpu"}}, "'gpu' is no device"},
      {{.devices = {"cuda:-1"}}, "is no device"},
      {{.balance = {3, 2}}, "differs from the plan's"},
      {{.schedule = "pipedream", .microbatches = 2}, "'online' and '1f1b' take more"},
      {{.chunks = 2}, "chunks is 2"},
      {{.schedule = "partime", .clip_norm = 1}, "'online' and '1f1b' can"},
      {{.schedule = "1f1b", .max_unlabelled = 1}, "'online' does"},
      {{.max_unlabelled = -1}, "max_unlabelled is -1"},
      {{.online = {.delay_per_stage = -1}}, "delay"},
      {{.online = {.damping = NAN}}, "damping"},
      {{.online = {.reach = -1}}, "reach"},
      {{.online = {.ramp = -1}}, "ramp"},
      {{.memory_limit = -1}, "memory limit"},
      {{.devices = {"cpu"}, .link = Link::nccl}, "needs GPUs"}};
  for (const auto& [options, named] : refused) {
    EXPECT_THAT(refusal(mlp(), {{2, 3}}, options), throws<InvalidArgument>(named));
  }
}

TEST(Refusals, NameWhatIsWrongWithThePlanOrTheModel) {
  EXPECT_THAT(refusal(mlp(), {}, {}), throws<InvalidArgument>("no balance"));
  EXPECT_THAT(refusal(mlp(), {{2, 2}}, {}), throws<InvalidArgument>("adds up to 4"));
  EXPECT_THAT(refusal(mlp(), {std::vector(6, 1)}, {}), throws<InvalidArgument>("at most 5 stages"));
  EXPECT_THAT(refusal(mlp(), {.balance = {2, 3}, .chunks = 2}, {.schedule = "gpipe"}),
              throws<InvalidArgument>("'interleaved' can"));
  EXPECT_THAT(refusal(mlp(), {.balance = {2, 3}, .layers = {"0", "1", "2", "x", "4"}}, {}),
              throws<InvalidArgument>("another model"));
  EXPECT_THAT(refusal(Net(), {{1}}, {}), throws<InvalidArgument>("no layers"));
  EXPECT_THAT(refusal(Net().batch_norm(2).again(0), {{1, 1}}, options_for("1f1b")),
              throws<InvalidArgument>("one buffer"));

  const Net aliased = mlp();
  aliased.parameters()[2].set_data(aliased.parameters()[0]);
  EXPECT_THAT(refusal(aliased, {{5}}, {}), throws<InvalidArgument>("share memory"));
}

using AsynchronousTies = PerSchedule;
INSTANTIATE_TEST_SUITE_P(All, AsynchronousTies, testing::Values("pipedream", "partime"),
                         name_of_schedule);

TEST_P(AsynchronousTies, AreRefusedAcrossACutUnlessFrozen) {
  EXPECT_THAT(refusal(tied_net(), {{3, 3}}, options_),
              throws<InvalidArgument>("'0.weight' and '5.w0' are tied"));
  const auto frozen = [] {
    const Net net = tied_net();
    net.parameters()[0].set_requires_grad(false);
    return net;
  };
  EXPECT_TRUE(follows_its_rule(frozen, {3, 3}, options_, batches(std::vector(6, 4), token_batch)));

  const auto within_a_stage = [] {
    return Net().linear(kWidth, kWidth).tanh().again(0).linear(kWidth, kClasses);
  };
  EXPECT_TRUE(
      follows_its_rule(within_a_stage, {3, 1}, options_, vector_batches(std::vector(6, 4))));
}

class Failure : public PerSchedule {
 protected:
  /// Streams until the pipeline fails; every later call must then throw the same.
  template <class Expected>
  std::optional<Expected> failure_of(const Net& net, const std::vector<Batch>& stream) {
    Pipeline pipeline(net, plan_for(options_, even_balance(net.size(), 4)), options_);
    try {
      train(pipeline, stream);
    } catch (const Expected& error) {
      EXPECT_THAT([&] { pipeline.push(stream[0].input); }, throws<Expected>(error.what()));
      EXPECT_THAT([&] { pipeline.drain(); }, throws<Expected>(error.what()));
      EXPECT_THAT([&] { pipeline.weights(); }, throws<Expected>(error.what()));
      EXPECT_THAT(
          [&] {
            while (pipeline.pop(std::chrono::minutes(1))) {
            }
          },
          throws<Expected>(error.what()));
      return error;
    }
    return std::nullopt;
  }

  /// 8 layers, of which "2" is `suspect` and lies in the second of four chunks.
  static Net with_layer(const std::function<Tensor(const Tensor&)>& suspect) {
    Net net;
    net.linear(kWidth, kWidth).tanh().map(suspect).linear(kWidth, kWidth).tanh();
    return net.linear(kWidth, kWidth).tanh().linear(kWidth, kClasses);
  }

  const std::vector<Batch> stream_ = vector_batches(std::vector(40, 4));
};
INSTANTIATE_TEST_SUITE_P(All, Failure, testing::ValuesIn(kPipelined), name_of_schedule);

TEST_P(Failure, InForwardNamesTheStageAndLayer) {
  const auto suspect = [calls = 0](const Tensor& x) mutable { return ++calls > 9 ? x.mm(x) : x; };
  const StageError error = failure_of<StageError>(with_layer(suspect), stream_).value();
  EXPECT_THAT(error.what(), testing::StartsWith("stage 1, layer '2', failed in forward: mat1 and"));
  EXPECT_THAT(error.what(), testing::Not(testing::HasSubstr("frame #")));
  EXPECT_EQ(error.stage(), 1);
  EXPECT_EQ(error.layer(), "2");
}

TEST_P(Failure, InBackwardNamesTheStageAndLayer) {
  const auto suspect = [](const Tensor& x) {
    return x.exp().add_(1);  // The gradient of exp needs its result.
  };
  const StageError error = failure_of<StageError>(with_layer(suspect), stream_).value();
  EXPECT_THAT(error.what(), testing::ContainsRegex("stage 1, layer '2', .*backward.*inplace"));
}

TEST_P(Failure, InTheLossOrTheOptimizerReachesTheCaller) {
  options_.optimizer = CustomOptimizer{.update = [](const ParameterUpdate&) { throw 7; }};
  EXPECT_THAT(failure_of<StageError>(mlp(), stream_).value().what(),
              testing::HasSubstr("in update: an exception of unknown type"));
  options_.loss = [](const Tensor& output, const Tensor&) { return output; };
  EXPECT_THAT(failure_of<StageError>(mlp(), stream_).value().what(),
              testing::HasSubstr("it must give their mean"));
  options_.loss = mean_squared_error;
  EXPECT_THAT(failure_of<StageError>(mlp(), stream_).value().what(),
              testing::HasSubstr("the loss failed: the output has the shape"));
}

TEST_P(Failure, AWeightThatIsUsedButNotRegisteredIsNotLeftUntrained) {
  Net net = mlp();
  net.map([bias = net.parameters()[1]](const Tensor& x) { return x.add(bias.sum()); });
  EXPECT_THAT(failure_of<StageError>(net, stream_).value().what(),
              testing::HasSubstr("'0.bias' is used outside"));
}

TEST_P(Failure, ANonFiniteLossNamesItsStep) {
  stream_[6].input.tensor()[1][0].fill_(NAN);
  const NonFiniteLoss error = failure_of<NonFiniteLoss>(mlp(), stream_).value();
  EXPECT_EQ(error.step(), 7);
  EXPECT_THAT(error.what(), testing::HasSubstr("NaN at step 7"));
}

TEST_P(Failure, TheDestructorAbandonsPendingWorkAndGivesTheNetBack) {
  const Net net = conv_net();
  {
    Pipeline pipeline(net, plan_for(options_, {2, 3, 3, 2}), options_);
    for (const auto& [input, target] : image_batches(std::vector(12, 4))) {
      pipeline.push(input, target);
      pipeline.push(input);
    }
  }
  EXPECT_TRUE(net.is_training(1));
  EXPECT_TRUE(net.forward(image_batch(2).input).tensor().isfinite().all().item<bool>());
}

TEST_P(Failure, SkippingCostsOnlyTheBadBatch) {
  options_.on_nonfinite = OnNonFinite::skip;
  std::vector<Batch> stream = image_batches(std::vector(20, 8));
  stream[9].input.tensor()[5][0][0][0].fill_(NAN);
  const Net net = conv_net();
  Pipeline pipeline(net, plan_for(options_, {2, 3, 3, 2}), options_);
  const std::vector<double> losses = train(pipeline, stream);

  for (std::size_t step = 0; step < losses.size(); ++step) {
    EXPECT_EQ(std::isfinite(losses[step]), step != 9) << step;
  }
  EXPECT_EQ(pipeline.stats().skipped, 1);
  const State state = net.state();
  for (const auto& [name, tensor] : state) {
    EXPECT_TRUE(tensor.isfinite().all().item<bool>()) << name;
  }
  const bool exact = std::ranges::count(kSynchronous, GetParam()) > 0;
  EXPECT_EQ(state.at("1.num_batches_tracked").item<int>(), exact ? 19 * 4 : 19);
  if (exact) {
    stream.erase(stream.begin() + 9);
    EXPECT_TRUE(identical(state, trained(conv_net(), {2, 3, 3, 2}, options_, stream)));
  }
}

TEST(Views, ThatOverlapAcrossACutMayNotBeWrittenTo) {
  const auto make = [] {
    return Net()
        .linear(kWidth, kClasses)
        .custom<Tensors, Tensor>([](const Tensor& x, const Tensors&) { return Tensors{x, x.t()}; })
        .custom<Tensor, Tensors>([](const Tensors& views, const Tensors&) {
          return views[0].relu_().add(views[1].t());
        });
  };
  const std::vector<Batch> stream = vector_batches({4});
  EXPECT_THAT([&] { trained(make(), {2, 1}, options_for("online"), stream); },
              throws<StageError>("several views"));
  EXPECT_TRUE(follows_its_rule(make, {1, 2}, options_for("online"), stream));
  EXPECT_THAT(balance(make(), stream.front(), options_for("online")).balance,
              testing::ElementsAre(1, 2));
}

}  // namespace
}  // namespace millrace::test
