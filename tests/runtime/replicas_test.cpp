// Copies of the pipeline, in one process or across several.

#include <millrace/error.h>

#include <ATen/ops/tensor_split.h>
#include <torch/csrc/autograd/custom_function.h>

#include <cmath>

#include "tests/support/audit.h"
#include "tests/support/checks.h"
#include "tests/support/folder.h"
#include "tests/support/ranks.h"
#include "tests/support/reference.h"

namespace millrace::test {
namespace {

class Replicas : public PerSchedule {
 protected:
  Replicas() { options_.replicas = 2; }

  [[nodiscard]] Options with_one_replica() const {
    Options options = options_;
    options.replicas = 1;
    options.alone = true;
    return options;
  }
};
INSTANTIATE_TEST_SUITE_P(Exact, Replicas, testing::ValuesIn(kSynchronous), name_of_schedule);

TEST_P(Replicas, EqualOnePipelineHoweverTheMicroBatchesDivide) {
  // The short batches leave some replicas without a sample.
  const std::vector<Batch> stream = vector_batches({24, 11, 1, 2, 24});
  for (const auto& [replicas, microbatches] : {std::pair{2, 2}, {2, 5}, {3, 4}, {4, 8}}) {
    options_.replicas = replicas;
    options_.microbatches = microbatches;
    for (const std::vector<int>& balance : {std::vector{5}, {2, 3}, {1, 1, 2, 1}}) {
      EXPECT_TRUE(follows_its_rule([] { return mlp(); }, balance, options_, stream)) << replicas;
    }
  }
}

TEST_P(Replicas, EqualTheWholeBatchWhenOneHasOnlyIgnoredTargets) {
  const std::vector<Batch> stream = vector_batches({24, 24});
  stream[0].target.tensor().narrow(0, 0, 13).fill_(-100);
  EXPECT_TRUE(near(trained(mlp(), {2, 3}, options_, stream),
                   trained(mlp(), {5}, options_for("sequential"), stream)));
}

TEST_P(Replicas, ClipAndTieAsOnePipelineDoes) {
  options_.clip_norm = 0.1;
  for (options_.replicas = 2; options_.replicas <= 3; ++options_.replicas) {
    for (const std::vector<int>& balance : {std::vector{6}, {3, 3}, {1, 2, 2, 1}}) {
      EXPECT_TRUE(follows_its_rule(tied_net, balance, options_, batches({8, 2, 5}, token_batch)));
    }
  }
}

TEST_P(Replicas, DrawTheDropoutOfOnePipeline) {
  const auto make = [] { return Net().linear(kWidth, 8).dropout(0.5).tanh().linear(8, kClasses); };
  const std::vector<Batch> stream = vector_batches({8, 8, 7});
  EXPECT_TRUE(near(trained(make(), {2, 2}, options_, stream),
                   trained(make(), {2, 2}, with_one_replica(), stream)));
}

TEST_P(Replicas, UpdateAWeightThatOnlyOneUsesAndNoneThatNoneDoes) {
  options_.optimizer = AdamW{.lr = 0.01, .weight_decay = 0.1};
  const auto make = [] {
    return Net()
        .custom<Tensor, Tensor>(
            [](const Tensor& x, const Tensors& w) { return x.size(0) == 1 ? x.mm(w[0]) : x; },
            {{kWidth, kWidth}, {kWidth, kWidth}})
        .linear(kWidth, kClasses);
  };
  EXPECT_TRUE(follows_its_rule(make, {1, 1}, options_, vector_batches({7, 8, 7})));
}

TEST_P(Replicas, KeepTheFirstOnesStatisticsAndScoreEachSampleOnceWithThem) {
  const auto make = [] { return Net().batch_norm(2).flatten().linear(32, kClasses); };
  const std::vector<Batch> stream = image_batches({8, 8, 8});
  const Batch test = image_batch(7);
  const Net net = make();
  Pipeline pipeline(net, plan_for(options_, {1, 2}), options_);
  const Net plain = make();
  for (const auto& [input, target] : stream) {
    pipeline.push(input, target);
    const std::vector<Tensor> microbatches = input.tensor().tensor_split(4);
    std::ignore = plain.forward(microbatches[0]);
    std::ignore = plain.forward(microbatches[1]);
  }
  pipeline.push(test.input);
  const Result evaluated = pipeline.evaluate(test.input, test.target);
  pipeline.drain();
  if (rank() > 0) {
    return;
  }
  EXPECT_TRUE(near(net.state().at("0.running_var"), plain.state().at("0.running_var")));
  net.set_training(false);
  const Tensor expected = net.forward(test.input).tensor();
  EXPECT_TRUE(near(evaluated.output, expected));
  EXPECT_NEAR(evaluated.loss, cross_entropy(expected, test.target).item<double>(), kExact);
  for (std::size_t step = 0; step < stream.size(); ++step) {
    EXPECT_EQ(pipeline.try_pop().value().output.size(0), 8);
  }
  EXPECT_TRUE(near(pipeline.try_pop().value().output, expected));
}

TEST_P(Replicas, AllSkipABatchThatIsNotFiniteInOne) {
  options_.on_nonfinite = OnNonFinite::skip;
  std::vector<Batch> stream = image_batches({8, 8, 8, 1, 8});
  const State expected = trained(conv_net(), {5, 5}, options_, {stream[0], stream[2], stream[4]});
  stream[1].input.tensor()[7].fill_(NAN);
  stream[3].input.tensor().fill_(NAN);
  EXPECT_TRUE(identical(trained(conv_net(), {5, 5}, options_, stream), expected));
}

TEST_P(Replicas, GoOnFromACheckpointOfAnotherNumber) {
  options_.optimizer = Adam{.lr = 0.01};
  const std::vector<Batch> stream = vector_batches({8, 8, 8});
  const Net whole = mlp();
  Pipeline first(whole, plan_for(options_, {2, 3}), options_);
  train(first, stream);
  const ScratchFolder folder;
  first.save(folder.path());
  train(first, stream);

  options_.replicas = 3;
  const Net resumed = mlp();
  Pipeline second(resumed, {{5}}, options_);
  EXPECT_EQ(second.load(folder.path()).plan.replicas, 2);
  train(second, stream);
  EXPECT_TRUE(near(shared(resumed.state()), shared(whole.state())));
}

TEST_P(Replicas, AreInOrderOnGpus) {
  // As on a GPU, so that the bits are the same.
  options_.compile = false;
  options_.clip_norm = 0.1;
  const std::vector<Batch> stream = image_batches({8, 8, 1, 8});
  const State expected = trained(conv_net(), {5, 5}, options_, stream);
  for (const char* devices : {"cuda", "cuda:0"}) {
    options_.devices = {devices};
    const Net net = conv_net();
    Audit audit({.gpus = 4});
    lead_or_follow(net, plan_for(options_, {5, 5}), options_, audit, [&](Engine& engine) {
      train(engine, stream);
      engine.evaluate({stream[0]});
      EXPECT_TRUE(identical(net.state(), expected));
    });
    EXPECT_THAT(Audit::findings(), testing::IsEmpty());
  }
}

struct Doubled : torch::autograd::Function<Doubled> {
  static Tensor forward(torch::autograd::AutogradContext* /*context*/, const Tensor& w) {
    return w.mul(2);
  }
  static Tensors backward(torch::autograd::AutogradContext* /*context*/, const Tensors& gradients) {
    return {gradients[0].mul(2)};
  }
};

TEST(ReplicaRefusals, TellACustomFunctionToTakeAViewOfItsWeight) {
  Options options = options_for("1f1b");
  options.replicas = 2;
  const auto follows = [&](bool takes_a_view) {
    const auto layer = [=](const Tensor& x, const Tensors& w) {
      return x.mm(Doubled::apply(takes_a_view ? w[0].view_as(w[0]) : w[0]));
    };
    return follows_its_rule(
        [&] { return Net().custom<Tensor, Tensor>(layer, {{kWidth, kClasses}}); }, {1}, options,
        vector_batches({8, 8}));
  };
  EXPECT_THAT([&] { std::ignore = follows(false); }, throws<StageError>("w.view_as(w)"));
  EXPECT_TRUE(follows(true));
}

TEST(ReplicaRefusals, NameWhatWouldWork) {
  const auto refused = [](const Options& options) {
    return [=] { const Pipeline pipeline(mlp(), {{2, 3}}, options); };
  };
  EXPECT_THAT(refused({.schedule = "pipedream", .replicas = 2}),
              throws<InvalidArgument>("'1f1b' can have more"));
  EXPECT_THAT(refused({.schedule = "1f1b", .replicas = 5}),
              throws<InvalidArgument>("at least 5 micro-batches"));
  EXPECT_THAT(refused({.replicas = -1}), throws<InvalidArgument>("replicas is -1"));
  EXPECT_THAT(refused({.replicas = 1, .auto_replicas = true}),
              throws<InvalidArgument>("only one of them"));
}

}  // namespace
}  // namespace millrace::test
