// What the GPU path makes and moves, counted on the auditing back end.

#include <millrace/error.h>

#include <cmath>

#include "runtime/engine/engine.h"
#include "tests/support/audit.h"
#include "tests/support/checks.h"
#include "tests/support/clocked_stream.h"

namespace millrace::test {
namespace {

Options on_gpus(const std::string& schedule) {
  Options options = options_for(schedule);
  options.devices = {"cuda"};
  return options;
}

TEST(GpuCosts, CommunicatorsAreMadeOnceUnlessTheyFail) {
  Audit backend({.gpus = 4, .transfers_until_failure = 200});
  const auto communicators_for = [&](int steps) {
    Engine engine(flatten(mlp()), {{1, 1, 2, 1}}, on_gpus("online"), backend);
    train(engine, vector_batches(std::vector(steps, 4)));
    return Audit::take_counts().communicators_made;
  };
  EXPECT_EQ(communicators_for(4), 6);
  EXPECT_EQ(communicators_for(4), 0);
  EXPECT_THROW(communicators_for(100), Error);
  Audit::take_counts();
  EXPECT_EQ(communicators_for(4), 6);
  EXPECT_THAT(Audit::findings(), testing::IsEmpty());
}

TEST(GpuCosts, TwoPipelinesAtOnceShareNoCommunicator) {
  Audit backend({});
  const Engine first(flatten(mlp()), {{2, 3}}, on_gpus("online"), backend);
  const Engine second(flatten(mlp()), {{2, 3}}, on_gpus("online"), backend);
  EXPECT_EQ(Audit::take_counts().communicators_made, 4);
}

TEST(GpuCosts, TheSteadyStateMakesNoEventAndTimesOnlyASample) {
  constexpr int kSteps = 400;
  // The programs keep a trace, which is soon full.
  for (const bool traces : {false, true}) {
    Options options = on_gpus("online");
    options.trace = traces;
    options.trace_limit = 10;
    options.online.delay_per_stage = 1;
    Audit backend({});
    Engine engine(flatten(mlp(2)), {{2, 1}}, options, backend);
    train(engine, vector_batches(std::vector(10, 2)));
    EXPECT_GT(Audit::take_counts().events_made, 0);

    train(engine, vector_batches(std::vector(kSteps, 2)));
    const Audit::Counts counts = Audit::take_counts();
    EXPECT_EQ(counts.events_made, 0);
    // Timing every action would take two events for each of three actions in two stages.
    EXPECT_LT(counts.timed_events_recorded, kSteps * (traces ? 7 : 3));
  }
}

TEST(GpuCosts, SampledTimesStandForAllActions) {
  ClockedStream stream;
  Stopwatch stopwatch(stream, nullptr, "");
  for (int action = 0; action < 3000; ++action) {
    // One long wait, among the actions that are not timed.
    stream.now += action == 500 ? 100 : 0.001;
    stopwatch.time({}, [&] { stream.now += 0.001 * (1 + action % 3); });
  }
  stopwatch.pause();
  EXPECT_NEAR(stopwatch.totals().busy_seconds, 6, 0.05);
  EXPECT_NEAR(stopwatch.totals().waiting_seconds, 103, 0.05);
}

TEST(GpuCosts, ALossOnlyResultMovesNoOutputToTheHost) {
  const std::vector<Batch> stream = vector_batches({64, 64, 64});
  Options options = on_gpus("1f1b");
  options.replicas = 2;
  options.metric = count_correct;
  for (const bool graphs : {false, true}) {
    options.cuda_graphs = graphs;
    const auto run = [&](bool keep_outputs, std::int64_t bytes_a_batch) {
      options.keep_outputs = keep_outputs;
      Audit backend({});
      Engine engine(flatten(mlp()), {{2, 3}}, options, backend);
      std::vector<Result> results;
      for (const auto& [input, target] : stream) {
        engine.push(input, target);
        results.push_back(engine.pop(std::chrono::minutes(1)).value());
      }
      results.push_back(engine.evaluate({stream[0]}).front());
      EXPECT_EQ(Audit::take_counts().bytes_downloaded, 4 * bytes_a_batch);
      engine.push(stream[0].input);
      EXPECT_TRUE(engine.pop(std::chrono::minutes(1)).value().output.defined()) << "a prediction";
      return results;
    };
    // A loss and a count for each of the four micro-batches.
    constexpr std::int64_t kScores = 4 * 2 * 8;
    const std::vector<Result> whole = run(true, kScores + 64 * kClasses * 8);
    const std::vector<Result> bare = run(false, kScores);
    for (std::size_t i = 0; i < whole.size(); ++i) {
      EXPECT_TRUE(bare[i].outputs.empty());
      EXPECT_EQ(bare[i].loss, whole[i].loss);
      const Tensor hits = whole[i].output.argmax(1).eq(stream[i % 3].target.tensor());
      EXPECT_EQ(bare[i].metric, hits.sum().item<double>());
    }
  }
}

TEST(Metric, IsNaNIfThereIsNoneAndMustBeOneNumber) {
  Options options = options_for("1f1b");
  const Batch batch = vector_batch(8);
  EXPECT_TRUE(
      std::isnan(Pipeline(mlp(), {{2, 3}}, options).evaluate(batch.input, batch.target).metric));
  options.metric = [](const Value& output, const Value&) { return output.tensor(); };
  EXPECT_THAT([&] { trained(mlp(), {2, 3}, options, {batch}); },
              throws<StageError>("the metric gave 10 numbers"));
}

TEST(GpuCosts, PinnedInputIsNotCopiedOnTheHostAndImagesAreRearrangedOnTheGpu) {
  const std::vector<Batch> stream = image_batches({1024, 1024, 1024});
  const Plan plan{.balance = {5, 5}, .channels_last = true};
  const Net expected = conv_net();
  Options whole = options_for("online");
  whole.microbatches = 1;
  Pipeline on_cpu(expected, plan, whole);
  train(on_cpu, stream);

  for (const bool pins : {false, true}) {
    const Net net = conv_net();
    Audit backend({});
    Options options = on_gpus("online");
    options.microbatches = 1;
    options.keep_results = false;
    Engine engine(flatten(net), plan, options, backend);
    const Tensor first = stream[0].input.tensor();
    const Tensor buffer =
        pins ? backend.pinned_like(first, at::MemoryFormat::Contiguous) : first.clone();
    Audit::take_counts();
    for (const auto& [input, target] : stream) {
      backend.current_stream(at::kCPU)->run([&] { buffer.copy_(input.tensor()); });
      engine.push(buffer, target);
    }
    engine.drain();
    // The target and the loss need a buffer each.
    EXPECT_EQ(Audit::take_counts().pinned_buffers, 3 * (pins ? 2 : 3));
    EXPECT_TRUE(near(net.state(), expected.state()));
    EXPECT_THAT(Audit::findings(), testing::IsEmpty());
  }
}

TEST(GpuCosts, ReplicasOnGpusOfTheirOwnAllReduceFromOneThread) {
  const std::vector<Batch> stream = vector_batches({8, 1, 8});
  Options options = options_for("1f1b");
  options.replicas = 4;
  const State expected = trained(mlp(), {2, 3}, options, stream);
  options.devices = {"cuda"};
  for (const Link link : {Link::automatic, Link::copy}) {
    options.link = link;
    const Net net = mlp();
    Audit backend({.gpus = 8});
    Engine engine(flatten(net), {{2, 3}}, options, backend);
    Audit::take_counts();
    train(engine, stream);
    const Audit::Counts counts = Audit::take_counts();
    EXPECT_EQ(counts.communicator_all_reduces, link == Link::copy ? 0 : 3 * 2);
    EXPECT_EQ(counts.threads_using_communicators, link == Link::copy ? 0 : 1);
    EXPECT_EQ(counts.worker_synchronizations, 0);
    EXPECT_TRUE(identical(net.state(), expected));
    EXPECT_THAT(Audit::findings(), testing::IsEmpty());
  }
}

}  // namespace
}  // namespace millrace::test
