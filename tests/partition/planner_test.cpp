// The planner on real layers. Nothing here depends on how fast they are.

#include "partition/planner.h"

#include <millrace/balance.h>
#include <millrace/error.h>

#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>

#include <cmath>
#include <thread>

#include "partition/measure/profiler.h"
#include "runtime/engine/engine.h"
#include "tests/support/audit.h"
#include "tests/support/checks.h"
#include "tests/support/clocked_stream.h"

namespace millrace::test {
namespace {

constexpr int kWide = 64;
constexpr int kRows = 128;
constexpr int kBytesAnActivation = kRows * kWide * 8;

Net wide_net(int depth) {
  Net net;
  for (int block = 0; block < depth; ++block) {
    net.linear(kWide, kWide).tanh();
  }
  return net;
}

Batch wide_batch(int rows = kRows) {
  return {at::randn({rows, kWide}, at::kDouble), at::randint(kWide, {rows}, at::kLong)};
}

Options staged(int stages, const std::string& schedule) {
  Options options = options_for(schedule);
  options.stages = stages;
  return options;
}

PlanReport report(const Net& net, const Batch& batch, const Options& options,
                  Backend& backend = system_backend()) {
  return plan_model({flatten(net), batch, backend}, options, Purpose::report);
}

TEST(Planner, ProfilesWhatEachLayerHoldsAndSaves) {
  const Net net =
      Net().linear(kWide, kWide).relu_in_place().linear(kWide, kWide).tanh().linear(kWide, kWide);
  const Profile profile = report(net, wide_batch(), staged(2, "pipedream")).profile;
  constexpr int kWeightBytes = (kWide + 1) * kWide * 8;
  EXPECT_EQ(profile.layers[0], (LayerSizes{"0", kWeightBytes / 8, kWeightBytes, kWeightBytes,
                                           kWeightBytes, kBytesAnActivation, kBytesAnActivation}));
  // Linear saves its input, unless the activation before it has saved that as its output.
  const std::vector<LayerCost>& costs = profile.devices.at(0).layers;
  for (const auto& [layer, saves, leaves] :
       {std::tuple{0, 1, 1}, {1, 1, 0}, {2, 0, 1}, {3, 1, 0}}) {
    EXPECT_EQ(costs[layer].activation_bytes, saves * kBytesAnActivation) << layer;
    EXPECT_EQ(costs[layer].unsaved_cut_bytes, leaves * kBytesAnActivation) << layer;
  }
  EXPECT_GT(profile.links.at(0).latency, 0);
  EXPECT_FALSE(profile.links.at(0).copies);
}

TEST(Planner, MeasuresBothLinksBetweenGpusAndThePipelineTakesTheFaster) {
  Options options = staged(2, "online");
  options.devices = {"cuda"};
  options.balance = {2, 2};
  for (const Link slow : {Link::nccl, Link::copy}) {
    const Net net = wide_net(2);
    const Batch batch = wide_batch(2);
    Audit backend({.slow_link = slow});
    const Plan plan = report(net, batch, options, backend).plan;
    EXPECT_EQ(plan.peer_copies, slow == Link::nccl);
    Audit::take_counts();
    Engine engine(flatten(net), plan, options, backend);
    train(engine, {batch});
    EXPECT_EQ(Audit::take_counts().communicator_transfers > 0, slow == Link::copy);
  }
}

TEST(PassTimer, GivesTheGpusTimeUnderGraphsAndElseTheLongerOfItAndTheHosts) {
  // A GPU that waits for each launch, unless it has been held up.
  struct Gpu : ClockedStream {
    void delay(double seconds) override { backlog = seconds; }
    void launch(double host, double kernel) {
      std::this_thread::sleep_for(std::chrono::duration<double>(host));
      now += std::max(host - std::exchange(backlog, 0), 0.0) + kernel;
    }
    double backlog = 0;
  } gpu;
  for (const bool graphed : {true, false}) {
    PassTimer timer(gpu, graphed);
    std::array<double, 2> seconds{};
    for (int series = 0; series < 2; ++series) {
      timer.restart();
      seconds = {timer.seconds_for([&] { gpu.launch(1e-3, 1e-5); }),
                 timer.seconds_for([&] { gpu.launch(0, 100); })};
    }
    EXPECT_TRUE(graphed ? std::abs(seconds[0] - 1e-5) < 1e-9 : seconds[0] >= 1e-3) << seconds[0];
    EXPECT_NEAR(seconds[1], 100, 1e-9);
  }
}

TEST(Planner, PredictsPeakMemoryUnderEverySchedule) {
  const Net net = wide_net(24);
  const std::vector<Layer> layers = flatten(net);
  const Batch batch = wide_batch(4 * kRows);
  for (const auto& [schedule, recompute] : {std::pair{"online", false},
                                            {"partime", false},
                                            {"gpipe", false},
                                            {"gpipe", true},
                                            {"1f1b", false},
                                            {"zero-bubble", false}}) {
    Options options = staged(2, schedule);
    options.recompute = recompute;
    options.balance = {24, 24};
    options.memory_limit = 1 << 30;
    options.max_in_flight = 1;
    const PlanReport planning =
        plan_model({layers, batch, system_backend()}, options, Purpose::plan);
    const auto measured = measure_peak_memory(Model(layers), batch, planning.plan, options);
    for (int stage = 0; stage < 2; ++stage) {
      EXPECT_NEAR(planning.estimate.stages[stage].bytes / measured[stage].value(), 1, 0.15)
          << schedule << ", stage " << stage;
    }
  }
}

TEST(Planner, TimesOnePipelineAgainAndAgain) {
  Pipeline pipeline(mlp(), {.balance = {2, 3}}, options_for("online"));
  for (int turn = 0; turn < 3; ++turn) {
    EXPECT_GT(time_steps(pipeline, vector_batches({4}), 0.01).steps, 0);
  }
}

TEST(Planner, ProfilesOneLayerAtATime) {
  constexpr int kWider = 512;
  Net net = Net().linear(kWide, kWider);
  for (int layer = 0; layer < 16; ++layer) {
    net.linear(kWider, kWider);
  }
  const Batch batch = wide_batch(2);
  Options options = staged(1, "sequential");
  options.memory_limit = 1 << 30;
  // The weights, their copies, gradients and momenta, of one layer in 16.
  EXPECT_LT(peak_bytes([&] { balance(net, batch, options); }), 6 * kWider * kWider * 8);
}

TEST(Planner, KeepsWithinAMemoryLimitOrSaysWhyNot) {
  const Net net = wide_net(8);
  const Batch batch = wide_batch();
  Options options = staged(2, "online");
  options.balance = {8, 8};
  const double even = report(net, batch, options).estimate.stages[0].bytes;
  options.memory_limit = std::llround(0.8 * even);
  EXPECT_THAT([&] { balance(net, batch, options); },
              throws<DoesNotFit>("a cut of the planner's own"));
  options.balance.clear();
  EXPECT_LT(balance(net, batch, options).balance.at(0), 8);
  options.memory_limit = 1000;
  EXPECT_THAT([&] { balance(net, batch, options); },
              throws<DoesNotFit>("over its limit of 1000 B"));
}

TEST(Planner, AutoGivesAnExactScheduleAndRecomputesOnlyToFit) {
  Options options = staged(2, "auto");
  const Batch batch = wide_batch(8 * kRows);
  const Plan roomy = balance(wide_net(12), batch, options);
  EXPECT_TRUE(find_schedule(roomy.schedule).exact);
  EXPECT_FALSE(roomy.recompute);
  EXPECT_EQ(plan_from_json(to_json(roomy)), roomy);

  const Net net = wide_net(12);
  Pipeline pipeline(net, roomy, options);
  train(pipeline, {batch, batch});
  EXPECT_TRUE(near(net.state(), trained(wide_net(12), {24}, options_for("gpipe"), {batch, batch})));
  EXPECT_THAT([&] { Pipeline(net, {.balance = {12, 12}}, options); },
              throws<InvalidArgument>("names none"));

  Options plain = staged(2, "1f1b");
  plain.balance = options.balance = {20, 4};
  options.memory_limit = std::llround(0.95 * report(net, batch, plain).estimate.stages[0].bytes);
  EXPECT_TRUE(balance(net, batch, options).recompute);
}

TEST(Planner, AutoStagesUsesAsManyDevicesAsHelp) {
  const auto slow = [](const Tensor& x) {
    std::this_thread::sleep_for(std::chrono::milliseconds(40));
    return x;
  };
  Audit backend({.gpus = 2});
  Options options = staged(0, "online");
  options.loss = {};
  options.devices = {"cuda"};
  options.auto_stages = true;
  const Batch batch{vector_batch(2).input};
  EXPECT_EQ(report(mlp(1).map(slow).map(slow), batch, options, backend).plan.stages(), 2);
  options.stages = 2;
  EXPECT_THAT([&] { balance(mlp(), batch, options); }, testing::Throws<InvalidArgument>());
}

TEST(Planner, AutoReplicasCopiesAModelThatNoCutCanDivide) {
  const auto slow = [](const Tensor& x) {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    return x;
  };
  Audit backend({.gpus = 2});
  Options options = staged(0, "1f1b");
  options.devices = {"cuda"};
  options.auto_replicas = true;
  const PlanReport planning = report(mlp(1).map(slow), vector_batch(8), options, backend);
  EXPECT_EQ(planning.plan.replicas, 2);
  EXPECT_THAT(planning.plan.devices, testing::ElementsAre("cuda:0", "cuda:1"));

  const Plan imagined = plan_from_profile(planning.profile, options, {.device_count = 4}).plan;
  EXPECT_EQ(imagined.replicas, 4);
  EXPECT_EQ(imagined.stages(), 1);
}

TEST(Planner, ProfilesEachKindOfGpuAndRespectsItsMemory) {
  const Net net = wide_net(8);
  const Batch batch = wide_batch();
  Audit backend(
      {.gpus = 3,
       .gpu_kinds = {{"big", 1 << 30}, {"big", 1 << 30}, {"small", 10 * kBytesAnActivation}}});
  Options options = staged(3, "online");
  options.devices = {"cuda"};
  const PlanReport planning = report(net, batch, options, backend);
  EXPECT_THAT(planning.profile.devices,
              testing::ElementsAre(testing::Field(&DeviceProfile::name, "big"),
                                   testing::Field(&DeviceProfile::name, "small")));
  EXPECT_THAT(planning.profile.links, testing::Each(testing::Field(&LinkProfile::copies, true)));
  EXPECT_LE(planning.estimate.stages[2].bytes, 10 * kBytesAnActivation);
  EXPECT_GT(planning.timed_runs, 0);
  EXPECT_THAT(Audit::findings(), testing::IsEmpty());
}

TEST(Planner, RefusesThePlanOfAModelWithOtherSizes) {
  const Plan plan = balance(mlp(1).tanh(), vector_batch(2), staged(2, "online"));
  const Net other = Net().linear(kWidth, kClasses + 1).tanh();
  EXPECT_THAT([&] { Pipeline(other, plan, options_for("online")); },
              throws<InvalidArgument>("another model: its layer '0' has 35"));
}

TEST(Planner, PlansForASampleWhoseLossIsNotFinite) {
  const Batch batch = vector_batch(4);
  batch.input.tensor().fill_(NAN);
  const Net net = mlp();
  EXPECT_EQ(balance(net, batch, staged(2, "online")).stages(), 2);
  EXPECT_TRUE(identical(net.state(), mlp().state()));
}

}  // namespace
}  // namespace millrace::test
