// CUDA graphs, on the auditing back end, whose graphs record and replay libtorch's operations.

#include <ATen/ops/native_dropout.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/rand_like.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include "runtime/engine/engine.h"
#include "tests/support/audit.h"
#include "tests/support/checks.h"
#include "tests/support/folder.h"
#include "tests/support/ranks.h"

namespace millrace::test {
namespace {

struct GraphedRun {
  State state;
  std::vector<StageStats> stages{};
};

/// Two streams on four chunks, with an evaluation in each. `state` has the results too.
GraphedRun run_on_gpus(const Net& net, Options options, bool graphs,
                       const std::vector<Batch>& stream) {
  options.devices = options.devices.size() > 1 ? options.devices : std::vector<std::string>{"cuda"};
  options.cuda_graphs = graphs;
  options.lr_schedule = [](std::int64_t step) { return 1 / (1 + 0.1 * static_cast<double>(step)); };
  Audit backend({.gpus = 2});
  Engine engine(flatten(net), plan_for(options, even_balance(net.size(), 4)), options, backend);
  GraphedRun run;
  for (int epoch = 0; epoch < 2; ++epoch) {
    for (std::size_t step = 0; step < stream.size(); ++step) {
      engine.push(stream[step].input, stream[step].target);
      if (step == 2) {
        run.state["evaluation"] = engine.evaluate({stream[0]}).front().output;
      }
    }
    engine.drain();
    // As a user may, through autograd's count of changes.
    for (const c10::NoGradGuard no_grad; const Tensor& parameter : net.parameters()) {
      parameter.mul_(0.9);
    }
  }
  while (const auto result = engine.pop({})) {
    run.state["output " + std::to_string(result->index)] = result->output;
  }
  run.state.merge(engine.weights());
  run.stages = engine.stats().stages;
  EXPECT_THAT(Audit::findings(), testing::IsEmpty());
  return run;
}

/// Compares with the same run without graphs, and gives the stages' reports.
std::vector<StageStats> expect_no_difference(const std::function<Net()>& make,
                                             const Options& options,
                                             const std::vector<Batch>& stream,
                                             double tolerance = kExact) {
  const GraphedRun graphed = run_on_gpus(make(), options, true, stream);
  EXPECT_TRUE(near(graphed.state, run_on_gpus(make(), options, false, stream).state, tolerance));
  return graphed.stages;
}

using Graphs = PerSchedule;
INSTANTIATE_TEST_SUITE_P(All, Graphs,
                         testing::Values("online", "pipedream", "partime", "gpipe", "1f1b",
                                         "interleaved"),
                         name_of_schedule);

TEST_P(Graphs, ChangeNothingAndLeaveOtherShapesToPlainPasses) {
  const std::vector<int> rows{8, 8, 8, 8, 8, 8, 8, 8, 8, 12, 8, 8};
  for (const StageStats& stage :
       expect_no_difference([] { return conv_net(); }, options_, image_batches(rows))) {
    // Both passes of all batches but the odd one. Under `partime`, the first six and those that
    // meet the odd one's gradient go only forward.
    EXPECT_GE(stage.replays, 2 * (GetParam() == "partime" ? 11 + 2 : 11 + 11));
    EXPECT_THAT(stage.graph_obstacle, testing::HasSubstr("another shape"));
    EXPECT_EQ(stage.captures, 1);
  }
}

/// 8 layers, of which three draw, in three ways.
Net drawing_net() {
  return Net()
      .linear(kWidth, kWidth)
      .dropout(0.3)
      .linear(kWidth, kWidth)
      .map([](const Tensor& x) { return x.add(at::rand_like(x)).mul(at::rand_like(x)); })
      .tanh()
      .linear(kWidth, kWidth)
      .map([](const Tensor& x) { return std::get<0>(at::native_dropout(x, 0.2, true)); })
      .linear(kWidth, kClasses);
}

TEST_P(Graphs, DrawWhatPlainPassesDraw) {
  for (const StageStats& stage :
       expect_no_difference(drawing_net, options_, vector_batches(std::vector(8, 8)))) {
    EXPECT_GE(stage.replays, 2 * 8);
    EXPECT_EQ(stage.graph_obstacle, "");
  }
}

/// In one process or across several.
using GraphedCrossing = PerSchedule;
INSTANTIATE_TEST_SUITE_P(All, GraphedCrossing, testing::Values("online", "1f1b", "interleaved"),
                         name_of_schedule);

TEST_P(GraphedCrossing, ReplicasAndProcessesReplayGraphsCapturedOnce) {
  options_.devices = {"cuda"};
  options_.replicas = 2;
  options_.microbatches = 5;
  const auto make = [] { return conv_net().dropout(0.2).linear(kClasses, kClasses); };
  const std::vector<Batch> stream = image_batches({10, 10, 10, 10, 10, 10});
  Plan plan = plan_for(options_, {3, 3, 3, 3});
  plan.channels_last = true;
  for (const int gpus : {1, 8}) {
    std::array<State, 2> states;
    for (const bool graphs : {false, true}) {
      options_.cuda_graphs = graphs;
      Audit audit({.gpus = gpus});
      lead_or_follow(make(), plan, options_, audit, [&](Engine& engine) {
        for (int epoch = 0; epoch < 3; ++epoch) {
          train(engine, stream);
          engine.evaluate({stream[0]});
        }
        states.at(graphs ? 1 : 0) = engine.weights();
        for (const StageStats& stage : engine.stats().stages) {
          EXPECT_EQ(stage.captures, graphs ? 1 : 0);
          // Both passes of the first replica's three micro-batches, in each chunk.
          EXPECT_EQ(stage.replays, graphs ? 3 * 6 * 2 * 3 * plan.chunks : 0)
              << stage.graph_obstacle;
        }
      });
      EXPECT_THAT(Audit::findings(), testing::IsEmpty());
    }
    EXPECT_TRUE(near(states[1], states[0]));
  }
}

class KeptGraphs : public testing::Test {
 protected:
  /// Gives how many graphs that captured, and expects the weights of a twin that has none.
  int captures_in_an_epoch(const std::function<void(const Net&, Engine&)>& before, int rows = 8) {
    const std::vector<Batch> stream =
        batches(std::vector(6, rows), [](int count) { return image_batch(count, at::kFloat); });
    Audit::take_counts();
    for (const auto& [net, engine] : {std::pair{&net_, &graphed_}, {&twin_, &plain_}}) {
      before(*net, *engine);
      train(*engine, stream);
    }
    EXPECT_TRUE(near(net_.state(), twin_.state(), 1e-4));
    EXPECT_THAT(Audit::findings(), testing::IsEmpty());
    return Audit::take_counts().captures;
  }

  Engine start(const Net& net, bool graphs) {
    Options options = options_for("online");
    options.optimizer = SGD{.lr = 1.0 / 64, .momentum = 0.5};
    options.devices = {"cuda:0"};
    options.cuda_graphs = graphs;
    return {flatten(net), {.balance = {5, 5}, .channels_last = true}, options, backend_};
  }

  Net net_ = conv_net(at::kFloat);
  Net twin_ = conv_net(at::kFloat);
  Audit backend_{{}};
  Engine graphed_ = start(net_, true);
  Engine plain_ = start(twin_, false);
  const ScratchFolder folder_;
};

// Two passes for each of the batches under way, and the update.
constexpr int kGraphsOfStage0 = 2 * 3 + 1;
constexpr int kGraphsOfStage1 = 2 * 1 + 1;

TEST_F(KeptGraphs, OutliveEpochsEvaluationsSavesAndNewNumbers) {
  EXPECT_EQ(captures_in_an_epoch([](auto&, auto&) {}), kGraphsOfStage0 + kGraphsOfStage1);
  const Batch test = image_batch(5, at::kFloat);
  for (int epoch = 0; epoch < 2; ++epoch) {
    EXPECT_EQ(captures_in_an_epoch([&](const Net& net, Engine& engine) {
                EXPECT_TRUE(net.parameters().front().is_contiguous());
                engine.evaluate({test});
                engine.save(folder_.path());
                engine.set_lr(1.0 / 128);
                for (const Tensor& parameter : net.parameters()) {
                  parameter.variable_data().mul_(0.5);
                }
              }),
              0);
  }
  EXPECT_EQ(graphed_.stats().stages.front().replays, 3 * 6 * 3);
}

TEST_F(KeptGraphs, AreCapturedAgainWhereAnAddressAShapeOrAModeHasChanged) {
  captures_in_an_epoch([](auto&, auto&) {});
  EXPECT_EQ(captures_in_an_epoch([](const Net& net, Engine&) {
              const Tensor last = net.parameters().back();
              last.set_data(last.variable_data().add(1));
            }),
            kGraphsOfStage1);
  EXPECT_EQ(captures_in_an_epoch([](const Net& net, Engine&) { net.set_training(1, false); }),
            kGraphsOfStage0);
  EXPECT_EQ(captures_in_an_epoch(
                [](const Net& net, Engine&) { net.parameters().back().set_requires_grad(false); }),
            kGraphsOfStage1);
  EXPECT_EQ(captures_in_an_epoch([](auto&, auto&) {}, 4), kGraphsOfStage0 + kGraphsOfStage1);
  // The optimizer's state moves.
  EXPECT_EQ(captures_in_an_epoch(
                [&](const Net&, Engine& engine) {
                  engine.save(folder_.path());
                  engine.load(folder_.path());
                },
                4),
            kGraphsOfStage0 + kGraphsOfStage1);
  EXPECT_EQ(captures_in_an_epoch([](auto&, auto&) {}, 4), 0);
}

TEST(GraphedUpdates, MoveEveryParameterAtEachBatchsOwnRate) {
  const auto make = [] { return mlp(4, at::kFloat); };
  const auto stream =
      batches(std::vector(10, 4), [](int rows) { return vector_batch(rows, at::kFloat); });
  Options options = options_for("online");
  for (const Optimizer& optimizer :
       {options.optimizer, Optimizer(Adam{.lr = 0.01}), Optimizer(AdamW{.lr = 0.01})}) {
    options.optimizer = optimizer;
    // The rate is rounded to float32.
    const std::vector<StageStats> stages = expect_no_difference(make, options, stream, 1e-5);
    EXPECT_EQ(stages.back().replays, 2 * 10 * 3);
    EXPECT_EQ(stages.back().graph_obstacle, "");
    const State after = run_on_gpus(make(), options, true, stream).state;
    for (const auto& [name, before] : make().state()) {
      EXPECT_FALSE(near(after.at(name), before, 1e-4)) << name;
    }
  }
}

TEST(GraphedPipelines, ReplayEveryMicroBatchUnderOnlineWithTiesAndClipping) {
  Options options = options_for("online");
  options.clip_norm = 0.1;
  // The last layer but one borrows too, and so needs versions of that weight.
  const auto make = [] {
    return Net().linear(kWidth, kWidth).tanh().again(0).tanh().again(0).linear(kWidth, kClasses);
  };
  for (const auto& [microbatches, rule] : {std::pair{1, options.online},
                                           {2, options.online},
                                           {4, options.online},
                                           {8, options.online},
                                           {4, OnlineRule()},
                                           {8, OnlineRule()}}) {
    options.microbatches = microbatches;
    options.online = rule;
    for (const StageStats& stage :
         expect_no_difference(make, options, vector_batches(std::vector(8, 8)))) {
      // A stage that owns no float64 weight replays its updates too.
      const int passes = 2 * 8 * 2 * microbatches;
      EXPECT_THAT(stage.replays, testing::AnyOf(passes, passes + 2 * 8)) << stage.graph_obstacle;
    }
  }
}

TEST(GraphedPipelines, TieClipAndInfer) {
  Options options = options_for("1f1b");
  options.clip_norm = 0.1;
  EXPECT_GT(
      expect_no_difference(tied_net, options, batches({8, 8, 8, 8}, token_batch)).back().replays,
      0);

  std::vector<Batch> frames = image_batches({2, 2, 2, 2});
  for (Batch& frame : frames) {
    frame.target = {};
  }
  EXPECT_EQ(expect_no_difference([] { return conv_net(); }, {.threads = 1}, frames).front().replays,
            2 * 5);
}

TEST(GraphedPipelines, SayWhichStageCannotBeCapturedAndWhy) {
  const auto make = [] {
    return Net()
        .linear(kWidth, kWidth)
        .tanh()
        .linear(kWidth, kWidth)
        .map([](const Tensor& x) { return x.mul(x.sum().is_nonzero() ? 2 : 1); })
        .linear(kWidth, kWidth)
        .map([](const Tensor& x) { return x.sum().item<double>() > 0 ? x : x.neg(); })
        .linear(kWidth, kClasses)
        .tanh();
  };
  const std::vector<Batch> stream = vector_batches({8, 8, 8, 8});
  Options options = options_for("1f1b");
  options.devices = {"cpu", "cuda:0", "cuda:1", "cuda:1"};
  const std::vector<StageStats> stages = expect_no_difference(make, options, stream);
  for (const auto& [stage, phrase] :
       {std::pair{0, "on the CPU"}, {1, "layer '3'"}, {2, "layer '5'"}}) {
    EXPECT_THAT(stages[stage].graph_obstacle, testing::HasSubstr(phrase));
    EXPECT_EQ(stages[stage].replays, 0);
  }
  EXPECT_EQ(stages[3].replays, 2 * 4 * 4 * 2);
  EXPECT_THAT(expect_no_difference(make, options_for("zero-bubble"), stream)[0].graph_obstacle,
              testing::HasSubstr("split"));
}

TEST(GraphedPipelines, LeaveAWeightAloneWhoseOutputGetsNoGradient) {
  const auto make = [] {
    return Net()
        .linear(kWidth, kWidth)
        .custom<Tensors, Tensor>(
            [](const Tensor& x, const Tensors& w) { return Tensors{x.mul(w[0]), x.mul(w[1])}; },
            {{kWidth}, {kWidth}})
        .custom<Tensor, Tensors>([](const Tensors& x, const Tensors&) { return x[0].tanh(); })
        .linear(kWidth, kClasses);
  };
  const auto stages =
      expect_no_difference(make, options_for("online"), vector_batches(std::vector(10, 4)));
  EXPECT_EQ(stages[1].captures, 1);
  EXPECT_THAT(stages[1].graph_obstacle, testing::HasSubstr("no gradient"));
}

TEST(AuditedGraphs, AreTiedToMemoryAndFreezeTheHostsNumbers) {
  Audit backend({});
  const auto stream = backend.new_stream({at::kCUDA, 0}, Backend::Purpose::compute);
  stream->run([&] {
    const Tensor sum = at::zeros({});
    const Tensor term = at::ones({});
    double factor = 2;
    const auto graph = stream->capture([&] { sum.add_(term.mul(factor++)); }, {});
    EXPECT_EQ(sum.item<double>(), 0);
    term.fill_(5);
    term.set_data(at::zeros({}));
    graph->replay();
    graph->replay();
    EXPECT_EQ(sum.item<double>(), 20);
  });
}

}  // namespace
}  // namespace millrace::test
