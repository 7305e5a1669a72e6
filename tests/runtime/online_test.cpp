// What `online` adds to the other asynchronous schedules, in one process or across several.

#include <millrace/checkpoint.h>

#include <cmath>

#include "runtime/engine/microbatch.h"
#include "tests/support/checks.h"
#include "tests/support/folder.h"
#include "tests/support/ranks.h"

namespace millrace::test {
namespace {

class Online : public testing::Test {
 protected:
  Options options_ = options_for("online");
};

TEST_F(Online, FollowsItsRuleForAnyDelayPredictionAndMicroBatches) {
  options_.optimizer = SGD{.lr = 0.01, .momentum = 0.9};
  // Short batches have fewer micro-batches.
  const std::vector<Batch> stream = image_batches({8, 8, 8, 8, 3, 8, 1, 1, 8, 8, 8});
  for (const OnlineRule rule :
       {OnlineRule{}, {1, 0.5, 1, 0}, {2, 0, 1, 2}, {2, 1, 2, 0}, {3, 0.9, 1, 1}}) {
    options_.online = rule;
    for (const int microbatches : {1, 3, 8}) {
      options_.microbatches = microbatches;
      EXPECT_TRUE(follows_its_rule([] { return conv_net(); }, {3, 4, 3}, options_, stream))
          << microbatches << " micro-batches, delay " << rule.delay_per_stage;
    }
  }
}

TEST_F(Online, SplitsEachBatchByItsSizeAndSavesWhatItChose) {
  options_.online = {};
  const std::vector<Batch> stream = vector_batches({200, 96, 64, 63, 5, 200});
  for (options_.replicas = 1; options_.replicas <= 2; ++options_.replicas) {
    EXPECT_TRUE(follows_its_rule([] { return mlp(); }, {2, 2, 1}, options_, stream));
  }

  options_.replicas = 1;
  Pipeline pipeline(mlp(), {{2, 2, 1}}, options_);
  const ScratchFolder folder;
  for (const auto& [rows, microbatches, delay] : {std::array{200, 6, 1}, {64, 4, 1}, {5, 1, 1}}) {
    train(pipeline, vector_batches({rows}));
    pipeline.save(folder.path());
    const Checkpoint checkpoint = pipeline.load(folder.path());
    EXPECT_EQ(checkpoint.microbatches, microbatches);
    EXPECT_EQ(checkpoint.online.delay_per_stage, delay);
  }
}

TEST_F(Online, CountsEachLabelledTokenAsASample) {
  const auto chosen = [&](const Tensor& input, const Tensor& target) {
    return microbatches_for(options_, 4, 1, size_to_split({input, target}));
  };
  const Tensor tokens = at::zeros({16, 64}, at::kLong);
  EXPECT_EQ(chosen(tokens, tokens), 16);
  EXPECT_EQ(chosen(tokens.narrow(0, 0, 3), tokens.narrow(0, 0, 3)), 3);
  // Rows of categories, as in a table, may go through batch norm.
  EXPECT_EQ(chosen(tokens, tokens.select(1, 0)), 1);
  EXPECT_EQ(chosen(tokens.to(at::kFloat), tokens.to(at::kFloat)), 1);
}

TEST_F(Online, TakesTrialStepsByItsRuleWithEachOptimizer) {
  const std::vector<Batch> stream = batches({12, 12, 12, 2, 12, 7, 12, 12}, token_batch);
  for (const Optimizer& optimizer :
       {Optimizer(Adam{.lr = 0.01, .weight_decay = 0.1}), Optimizer(AdamW{.lr = 0.01}),
        Optimizer(SGD{.lr = 0.05, .momentum = 0.9, .nesterov = true})}) {
    options_.optimizer = optimizer;
    for (const auto& [replicas, microbatches, delay] :
         {std::array{1, 8, 1}, {1, 7, 2}, {2, 9, 1}}) {
      options_.replicas = replicas;
      options_.microbatches = microbatches;
      options_.online = {.delay_per_stage = delay, .ramp = delay - 1};
      options_.clip_norm = microbatches == 7 ? 0 : 0.1;
      EXPECT_TRUE(follows_its_rule(tied_net, {1, 2, 2, 1}, options_, stream))
          << optimizer.index() << ", " << microbatches << " micro-batches";
    }
  }
}

TEST_F(Online, IsExactIfAllMicroBatchesOfABatchAgree) {
  options_.online = {};
  options_.optimizer = Adam{.lr = 0.05};
  options_.microbatches = 4;
  std::vector<Batch> stream;
  for (const auto& [input, target] : vector_batches(std::vector(6, 2))) {
    stream.push_back({input.tensor().repeat({4, 1}), target.tensor().repeat({4})});
  }
  EXPECT_TRUE(
      near(trained(mlp(), {2, 2, 1}, options_, stream), trained(mlp(), {5}, options_, stream)));
}

TEST_F(Online, MovesTheFirstLayerOfAShortRunAsFarAsPlainTrainingDoes) {
  options_.online = {};
  options_.optimizer = Adam{.lr = 1e-3};
  const std::vector<Batch> stream = image_batches(std::vector(38, 8));
  const auto distance = [&](const std::vector<int>& balance) {
    const Tensor before = conv_net().state().at("0.weight");
    return trained(conv_net(), balance, options_, stream)
        .at("0.weight")
        .dist(before)
        .item<double>();
  };
  EXPECT_NEAR(distance({2, 3, 3, 2}) / distance({10}), 1, 0.2);
}

TEST_F(Online, TiesClipsAndSumsOverReplicasByItsRule) {
  const std::vector<Batch> stream = batches({8, 8, 2, 8, 8, 5, 8, 8}, token_batch);
  options_.clip_norm = 0.1;
  options_.optimizer = AdamW{.lr = 0.01};
  for (const auto& [replicas, microbatches] : {std::pair{1, 1}, {1, 4}, {2, 2}, {2, 5}, {3, 8}}) {
    options_.replicas = replicas;
    options_.microbatches = microbatches;
    for (const std::vector<int>& balance : {std::vector{3, 3}, {1, 2, 2, 1}}) {
      EXPECT_TRUE(follows_its_rule(tied_net, balance, options_, stream))
          << replicas << " replicas, " << microbatches << " micro-batches";
    }
  }
}

TEST_F(Online, TrainsOneModuleThatRunsInSeveralStages) {
  const auto make = [] {
    return Net().linear(kWidth, kWidth).tanh().again(0).again(1).again(0).linear(kWidth, kClasses);
  };
  for (const int microbatches : {1, 8}) {
    options_.microbatches = microbatches;
    EXPECT_TRUE(follows_its_rule(make, {2, 1, 2, 1}, options_, vector_batches(std::vector(10, 8))));
  }
}

TEST_F(Online, EvaluatesOneModelInMidStreamAndLeavesNoTrace) {
  const std::vector<Batch> stream = batches(std::vector(8, 8), token_batch);
  options_.replicas = 2;
  options_.microbatches = 4;
  const Net net = tied_net();
  Pipeline pipeline(net, {{1, 2, 2, 1}}, options_);
  for (const auto& [input, target] : stream) {
    pipeline.push(input, target);
    const double loss = pipeline.evaluate(input, target).loss;
    const State weights = shared(pipeline.weights());
    EXPECT_TRUE(near(weights.at("5.w0"), weights.at("0.weight"), 0));
    const Net twin = tied_net();
    const State initial = twin.state();
    for (const Tensor& parameter : twin.parameters()) {
      const auto named = std::ranges::find_if(
          initial, [&](const auto& each) { return each.second.equal(parameter); });
      parameter.variable_data().copy_(weights.at(named->first));
    }
    EXPECT_NEAR(loss, cross_entropy(twin.forward(input), target).item<double>(), kExact);
  }
  pipeline.drain();
  EXPECT_TRUE(identical(shared(net.state()), trained(tied_net(), {1, 2, 2, 1}, options_, stream)));
}

TEST_F(Online, SkipsTheWholeBatchOfAMicroBatchThatIsNotFinite) {
  options_.on_nonfinite = OnNonFinite::skip;
  options_.clip_norm = 1;
  const std::vector<Batch> stream = vector_batches({8});
  stream[0].input.tensor()[3].fill_(NAN);
  options_.microbatches = 4;
  for (options_.replicas = 1; options_.replicas <= 2; ++options_.replicas) {
    EXPECT_TRUE(identical(trained(mlp(), {2, 2, 1}, options_, stream), mlp().state()));
  }
}

}  // namespace
}  // namespace millrace::test
