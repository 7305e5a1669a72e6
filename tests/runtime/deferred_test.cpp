// Parameters that exist only where a stage needs them, and batches that each process loads itself.
// These also run in three processes.

#include <millrace/millrace.h>

#include <ATen/ops/arange.h>
#include <ATen/ops/linear.h>
#include <gmock/gmock.h>

#include <filesystem>
#include <set>

#include "tests/support/checks.h"
#include "tests/support/folder.h"
#include "tests/support/ranks.h"

namespace millrace::test {
namespace {

Tensor wave(std::int64_t rows, double phase) {
  return at::arange(rows * 4, at::kDouble).mul(0.7).add(phase).sin().view({rows, 4});
}

/// Six linear layers, of which the first and the last share their weight.
struct WaveModel {
  explicit WaveModel(bool defers, bool only_rank_0_can = false) {
    for (int number = 0; number < 6; ++number) {
      const std::string name = std::to_string(number);
      const Tensor weight =
          number == 5
              ? weights.front()
              : (defers ? placeholder({4, 4}, at::kDouble) : wave(4, number)).requires_grad_();
      weights.push_back(weight);
      layers.push_back(
          {.name = name,
           .forward = [weight](const Value& x) { return at::linear(x.tensor(), weight).tanh(); },
           .parameters = {{name + ".weight", weight}}});
      if (defers && number < 5) {
        layers.back().sources[name + ".weight"] = [=, made = made] {
          made->insert(number);
          return only_rank_0_can && rank() > 0 ? Tensor() : wave(4, number);
        };
      }
    }
  }

  [[nodiscard]] std::set<int> existing() const {
    std::set<int> numbers;
    for (int number = 0; number < 5; ++number) {
      if (!is_placeholder(weights[number])) {
        numbers.insert(number);
      }
    }
    return numbers;
  }

  std::shared_ptr<std::set<int>> made = std::make_shared<std::set<int>>();
  std::vector<Tensor> weights;
  std::vector<Layer> layers;
};

Batch wave_batch(std::int64_t number, std::int64_t rows = 12) {
  const Tensor labels = at::arange(rows, at::kLong).add(number).remainder(4);
  labels.narrow(0, 0, number % 2 == 0 ? 0 : 5).fill_(-100);
  return {wave(rows, static_cast<double>(number)), labels};
}

void push_waves(Pipeline& pipeline, int first, int end) {
  for (int number = first; number < end; ++number) {
    pipeline.push(wave_batch(number).input, wave_batch(number).target);
  }
  pipeline.drain();
}

class DeferredWeights : public testing::Test {
 protected:
  [[nodiscard]] State after_steps(int steps) const {
    Options alone = options_;
    alone.alone = true;
    Pipeline pipeline(Model(WaveModel(false).layers), {{6}}, alone);
    push_waves(pipeline, 0, steps);
    return pipeline.weights();
  }

  Options options_{.loss = cross_entropy,
                   .optimizer = Adam{.lr = 0.05},
                   .schedule = "1f1b",
                   .devices = {"cpu"},
                   .threads = 1};
  const Plan plan_{{2, 2, 2}};
};

TEST_F(DeferredWeights, EachProcessMakesAndKeepsOnlyItsOwn) {
  const WaveModel model(true);
  Pipeline pipeline(Model(model.layers), plan_, options_);
  push_waves(pipeline, 0, 3);
  const std::vector<std::set<int>> by_rank{{0, 1}, {2, 3}, {0, 4}};
  const std::set<int> own = rank_count() == 1 ? std::set{0, 1, 2, 3, 4} : by_rank[rank()];
  EXPECT_EQ(*model.made, own);
  EXPECT_TRUE(near(shared(pipeline.weights()), after_steps(3)));
  EXPECT_EQ(model.existing(), own);
}

TEST_F(DeferredWeights, PlanningLeavesNoneBehind) {
  const WaveModel model(true);
  options_.stages = 3;
  EXPECT_EQ(balance(Model(model.layers), wave_batch(0), options_).stages(), 3);
  EXPECT_THAT(model.existing(), testing::IsEmpty());
}

TEST_F(DeferredWeights, Rank0SendsWhatTheOthersCannotMake) {
  const WaveModel model(true, /*only_rank_0_can=*/true);
  Pipeline pipeline(Model(model.layers), plan_, options_);
  push_waves(pipeline, 0, 2);
  EXPECT_TRUE(near(shared(pipeline.weights()), after_steps(2)));
}

TEST_F(DeferredWeights, ARankWithOtherFilesGetsTheWeightsOfRank0) {
  WaveModel model(true);
  if (rank() == 2) {
    model.layers[4].sources["4.weight"] = [] { return wave(4, 99); };
    model.layers[4].sources_fingerprint = 1;
  }
  Pipeline pipeline(Model(model.layers), plan_, options_);
  push_waves(pipeline, 0, 2);
  EXPECT_TRUE(near(shared(pipeline.weights()), after_steps(2)));
}

TEST_F(DeferredWeights, WeightsThatRank0LoadsAfterADrainReachEveryStage) {
  options_.optimizer = SGD{.lr = 0.1};
  const WaveModel model(true);
  Pipeline pipeline(Model(model.layers), plan_, options_);
  push_waves(pipeline, 5, 7);
  if (rank() == 0) {
    load_weights(Model(model.layers), after_steps(0));
  }
  push_waves(pipeline, 0, 2);
  EXPECT_TRUE(near(shared(pipeline.weights()), after_steps(2)));
}

TEST_F(DeferredWeights, ALaterPipelineWithAnotherCutGoesOnFromTheTrainedWeights) {
  options_.optimizer = SGD{.lr = 0.1};
  const WaveModel model(true);
  int step = 0;
  for (const Plan& plan : {plan_, Plan{{1, 5}}, Plan{{4, 1, 1}}}) {
    Pipeline pipeline(Model(model.layers), plan, options_);
    push_waves(pipeline, step, step + 1);
    EXPECT_TRUE(near(shared(pipeline.weights()), after_steps(++step)));
  }
}

TEST_F(DeferredWeights, ATiedWeightIsTheOwnersEverywhereAfterADrainUnderOnline) {
  options_.schedule = "online";
  const auto train = [&](const WaveModel& model) {
    Pipeline pipeline(Model(model.layers), plan_, options_);
    push_waves(pipeline, 0, 3);
    push_waves(pipeline, 3, 6);
    return pipeline.weights();
  };
  const WaveModel model(true);
  const State found = shared(train(model));
  options_.alone = true;
  const State expected = train(WaveModel(false));
  EXPECT_TRUE(near(found, expected));
  EXPECT_TRUE(is_placeholder(model.weights[5]) || model.weights[5].equal(expected.at("0.weight")));
}

TEST_F(DeferredWeights, ACheckpointResumesOnAnotherCutAndLoadsAsWeights) {
  // Only rank 0's folder counts, and the others see it.
  const ScratchFolder folder;
  {
    Pipeline pipeline(Model(WaveModel(true).layers), plan_, options_);
    push_waves(pipeline, 0, 2);
    pipeline.save(folder.path());
  }
  options_.replicas = 2;
  Pipeline pipeline(Model(WaveModel(true).layers), {{1, 5}}, options_);
  EXPECT_EQ(pipeline.load(folder.path()).steps, 2);
  push_waves(pipeline, 2, 4);
  pipeline.save_weights(folder.path() / "model.safetensors");
  if (rank() == 0) {
    EXPECT_TRUE(
        near(read_safetensors(folder.path() / "model.safetensors").tensors, after_steps(4)));
    options_.alone = true;
    const Model reread = with_weights_from(WaveModel(false).layers, folder.path());
    EXPECT_TRUE(near(Pipeline(reread, {{6}}, options_).weights(), after_steps(4)));
  }
}

TEST_F(DeferredWeights, WithoutASharedFolderAllPassesThroughRank0) {
  const ScratchFolder folder;
  // Each process finds a folder of its own at this path, as on hosts without a shared disk.
  const std::filesystem::path before = std::filesystem::current_path();
  std::filesystem::current_path(folder.path());
  const std::filesystem::path own = "/proc/self/cwd/state";
  {
    Pipeline pipeline(Model(WaveModel(true).layers), plan_, options_);
    push_waves(pipeline, 0, 2);
    pipeline.save(own);
  }
  EXPECT_EQ(std::filesystem::exists(own), rank() == 0);
  {
    // And there the others find another checkpoint with the same file names.
    Options alone = options_;
    alone.alone = true;
    Pipeline other(Model(WaveModel(true).layers), plan_, alone);
    push_waves(other, 7, 8);
    other.save(rank() == 0 ? folder.path() / "unused" : own);
  }
  Pipeline pipeline(Model(WaveModel(true).layers), {{1, 1, 4}}, options_);
  pipeline.load(own);
  push_waves(pipeline, 2, 4);
  EXPECT_TRUE(near(shared(pipeline.weights()), after_steps(4)));
  std::filesystem::current_path(before);
}

TEST_F(DeferredWeights, APlaceholderNeedsASourceOfItsShape) {
  WaveModel model(true);
  options_.alone = true;
  model.layers[2].sources["2.weight"] = [] { return wave(3, 0); };
  EXPECT_THAT([&] { Pipeline(Model(model.layers), plan_, options_); },
              throws<InvalidArgument>("the source of '2.weight'"));
  model.layers[2].sources.clear();
  EXPECT_THAT([&] { Model{model.layers}; }, throws<InvalidArgument>("'2.weight' is a placeholder"));
}

using LoadingRows = DeferredWeights;

TEST_F(LoadingRows, EachReplicaLoadsItsOwnAndTheResultIsThatOfTheWholeBatch) {
  std::int64_t loaded = 0;
  options_.load_rows = [&](std::int64_t number, std::int64_t first, std::int64_t count) {
    if (number < 0 && rank() == rank_count() - 1) {
      throw InvalidArgument("no such batch");
    }
    loaded += count;
    const auto [input, target] = wave_batch(std::max<std::int64_t>(number, 0));
    return Batch{input.tensor().narrow(0, first, count), target.tensor().narrow(0, first, count)};
  };
  const State expected = after_steps(4);
  options_.microbatches = 6;
  for (const auto& [balance, replicas, rows_in_three] :
       {std::tuple{std::vector{6}, 3, std::vector{4, 4, 4}},
        {{3, 3}, 2, {6, 6, 6}},
        {{2, 2, 2}, 1, {12, 0, 12}}}) {
    options_.replicas = replicas;
    Pipeline pipeline(Model(WaveModel(true).layers), {balance}, options_);
    EXPECT_THAT([&] { pipeline.push_rows(-1, {12}); }, throws<InvalidArgument>("no such batch"));
    loaded = 0;
    for (int number = 0; number < 4; ++number) {
      EXPECT_EQ(pipeline.push_rows(number, {12}), number);
    }
    EXPECT_EQ(loaded, 4 * (rank_count() == 1 ? 12 : rows_in_three[rank()]));
    EXPECT_TRUE(near(shared(pipeline.weights()), expected));
  }
}

}  // namespace
}  // namespace millrace::test
