// The real CUDA back end against the CPU, over each link. All is skipped without a GPU.

#include <millrace/balance.h>
#include <millrace/error.h>
#include <millrace/system.h>

#include <ATen/ops/zeros.h>

#include <cmath>

#include "tests/gpu/without_gpu.h"
#include "tests/support/checks.h"
#include "tests/support/folder.h"

namespace millrace::test {
namespace {

struct Wiring {
  const char* name;
  std::vector<std::string> devices;
  Link link = Link::automatic;
  int gpus = 1;
};

const std::vector<Wiring> kWirings{{"events", {"cuda:0"}},
                                   {"copies_on_one_gpu", {"cuda:0"}, Link::copy},
                                   {"nccl_on_one_gpu", {"cuda:0"}, Link::nccl},
                                   {"cpu_and_gpu", {"cpu", "cuda:0", "cpu", "cuda:0"}},
                                   {"copies_between_gpus", {"cuda"}, Link::copy, 2},
                                   {"nccl_between_gpus", {"cuda"}, Link::automatic, 2}};

/// Keeps a GPU's stream busy for a while, so that the host runs far ahead of it and a missing wait
/// or an early release shows in the numbers.
Tensor hold_up(const Tensor& x) {
  const std::int64_t size = x.is_cuda() ? 2048 : 2;
  const Tensor zeros = at::zeros({size, size}, x.options().dtype(at::kFloat));
  return x.add(zeros.mm(zeros).sum());
}

/// 12 layers. Strided, integer, boolean and host tensors cross its cuts.
Net awkward_net() {
  return Net()
      .conv(2, 3)
      .map(hold_up)
      .map([](const Tensor& x) { return x.transpose(2, 3); })
      .batch_norm(3)
      .flatten()
      .custom<Tensors, Tensor>([](const Tensor& x, const Tensors&) {
        return Tensors{x.narrow(1, 8, 32), x.narrow(1, 0, 32).gt(0),
                       x.argmax(1, true).add(1LL << 40), at::zeros({}, at::kLong).add(3)};
      })
      .custom<Tensor, Tensors>([](const Tensors& x, const Tensors&) {
        return x[0].mul(x[1]).add(x[2].remainder(2)).div(x[3]);
      })
      .linear(32, kWidth)
      .map(hold_up)
      .relu_in_place()
      .layer_norm(kWidth)
      .linear(kWidth, kClasses);
}

class OnGpu : public testing::TestWithParam<Wiring> {
 protected:
  void SetUp() override {
    if (const SystemInfo info = system_info(); !kWithoutGpu && info.gpus < GetParam().gpus) {
      GTEST_SKIP() << (info.gpus == 0 ? info.why_no_gpus : "needs two GPUs");
    }
  }

  static Options wired(Options options) {
    if (!kWithoutGpu) {
      options.devices = GetParam().devices;
      options.link = GetParam().link;
    }
    return options;
  }

  static void expect_the_cpus_result(const std::function<Net()>& make, const Options& options,
                                     const std::vector<Batch>& stream) {
    SCOPED_TRACE(options.schedule);
    const auto run = [&](const Options& chosen, at::Device inputs) {
      const Net net = make();
      Pipeline pipeline(net, plan_for(chosen, even_balance(net.size(), 4)), chosen);
      State seen;
      for (std::size_t step = 0; step < stream.size(); ++step) {
        // Every other input is already on the GPU; each is overwritten at once.
        const Tensor input =
            stream[step].input.tensor().to(step % 2 == 0 ? inputs : at::kCPU).clone();
        pipeline.push(input, stream[step].target);
        input.zero_();
        if (step == stream.size() / 2) {
          seen["evaluation"] = pipeline.evaluate(stream[0].input, stream[0].target).output;
        }
      }
      pipeline.drain();
      const std::vector<StageStats> stages = pipeline.stats().stages;
      for (std::size_t stage = 0; stage < stages.size(); ++stage) {
        const bool replays = chosen.cuda_graphs && chosen.schedule != "zero-bubble" &&
                             pipeline.plan().devices[stage] != "cpu";
        EXPECT_EQ(stages[stage].replays > 0, replays) << stages[stage].graph_obstacle;
      }
      while (const auto result = pipeline.try_pop()) {
        seen["output " + std::to_string(result->index)] = result->output.nan_to_num();
      }
      seen.merge(net.state());
      return seen;
    };
    EXPECT_TRUE(near(run(wired(options), gpu()), run(options, at::kCPU)));
  }
};
INSTANTIATE_TEST_SUITE_P(Links, OnGpu, testing::ValuesIn(kWirings),
                         [](const auto& each) { return each.param.name; });

TEST_P(OnGpu, EachScheduleGivesTheCpusResult) {
  for (const std::string& schedule : kPipelined) {
    expect_the_cpus_result(awkward_net, options_for(schedule),
                           image_batches({8, 8, 8, 8, 8, 5, 8, 8, 8, 8, 8, 8, 8, 8, 8, 3}));
  }
}

TEST_P(OnGpu, GraphsGiveTheCpusResult) {
  for (const std::string& schedule : kPipelined) {
    Options options = options_for(schedule);
    options.cuda_graphs = true;
    expect_the_cpus_result([] { return conv_net(); }, options,
                           image_batches({8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 12, 8, 8, 8}));
  }
}

TEST_P(OnGpu, ReplicasGiveTheCpusResultWithAndWithoutGraphs) {
  Options options = options_for("1f1b");
  options.replicas = 2;
  for (const bool graphs : {false, true}) {
    options.cuda_graphs = graphs;
    expect_the_cpus_result([] { return conv_net(); }, options, image_batches({8, 8, 8, 1, 8, 8}));
  }
  // With several GPUs, each replica has its own, and they all-reduce.
  const std::vector<Batch> stream = vector_batches({8, 8, 8});
  EXPECT_TRUE(
      near(trained(mlp(), {5}, wired(options), stream), trained(mlp(), {5}, options, stream)));
}

TEST_P(OnGpu, GraphedUpdatesMatchPlainOnesAndTheTraceHasDeviceTimes) {
  const auto stream =
      batches(std::vector(12, 8), [](int rows) { return vector_batch(rows, at::kFloat); });
  Options options = wired(options_for("online"));
  options.optimizer = Adam{.lr = 0.01};
  options.lr_schedule = [](std::int64_t step) { return 1 / static_cast<double>(step + 1); };
  const State plain = trained(mlp(4, at::kFloat), {2, 2, 2, 1}, options, stream);
  options.cuda_graphs = options.trace = true;
  Pipeline pipeline(mlp(4, at::kFloat), {.balance = {2, 2, 2, 1}}, options);
  train(pipeline, stream);
  EXPECT_TRUE(near(pipeline.weights(), plain, 1e-5));
  const StageStats last = pipeline.stats().stages.back();
  EXPECT_EQ(last.replays, kWithoutGpu ? 0 : 3 * 12) << last.graph_obstacle;
  EXPECT_GT(last.busy_seconds, 0);
  EXPECT_THAT(pipeline.trace(), testing::HasSubstr("backward"));
}

TEST_P(OnGpu, CheckpointsPassBetweenTheGpuAndTheCpu) {
  const std::vector<Batch> stream = image_batches({8, 8, 8});
  for (const Optimizer& optimizer : {Optimizer(Adam{}), Optimizer(Adadelta{})}) {
    Options options = options_for("1f1b");
    options.optimizer = optimizer;
    const auto run = [&](const std::vector<Options>& legs) {
      const ScratchFolder folder;
      for (const Options& leg : legs) {
        Pipeline pipeline(conv_net(), {.balance = even_balance(conv_net().size(), 4)}, leg);
        if (find_checkpoint(folder.path())) {
          pipeline.load(folder.path());
        }
        train(pipeline, stream);
        pipeline.save(folder.path());
      }
      const Net net = conv_net();
      Pipeline(net, {.balance = {net.size()}}, options).load(folder.path());
      return net.state();
    };
    EXPECT_TRUE(near(run({wired(options), options, wired(options)}),
                     run({options, options, options}), 1e-6));
  }
}

TEST_P(OnGpu, TiesClippingAndRecomputationGiveTheCpusResult) {
  Options options = options_for("zero-bubble");
  options.clip_norm = 0.1;
  options.recompute = true;
  expect_the_cpus_result(tied_net, options, batches({8, 8, 5, 8}, token_batch));
}

TEST_P(OnGpu, FusedAdamAndSkippingGiveTheCpusResult) {
  std::vector<Batch> stream = image_batches(std::vector(12, 8));
  stream[5].input.tensor()[0].fill_(NAN);
  Options options = options_for("online");
  options.on_nonfinite = OnNonFinite::skip;
  for (const Optimizer& optimizer : {Optimizer(Adam{}), Optimizer(AdamW{})}) {
    options.optimizer = optimizer;
    expect_the_cpus_result([] { return conv_net(); }, options, stream);
  }
}

TEST_P(OnGpu, ProfilesAndTrainsInBfloat16WithReproducibleDropout) {
  const auto make = [] { return mlp(3, at::kFloat).dropout(0.3).linear(kClasses, kClasses); };
  const std::vector<Batch> stream =
      batches(std::vector(6, 16), [](int rows) { return vector_batch(rows, at::kFloat); });
  Options options = wired(options_for("1f1b"));
  options.stages = 4;
  options.autocast_bfloat16 = true;
  const Plan plan = balance(make(), stream[0], options);
  const auto run = [&] {
    Pipeline pipeline(make(), plan, options);
    train(pipeline, stream);
    EXPECT_EQ(pipeline.evaluate(stream[0].input, {}).output.scalar_type(), at::kBFloat16);
    return pipeline.weights();
  };
  const State first = run();
  EXPECT_TRUE(identical(run(), first));
  options.seed = 1;
  EXPECT_FALSE(identical(run(), first));
}

TEST_P(OnGpu, ABadLossStopsItAndTheDestructorReturns) {
  std::vector<Batch> stream = image_batches(std::vector(30, 4));
  stream[3].input.tensor().fill_(NAN);
  EXPECT_THAT([&] { trained(awkward_net(), {3, 3, 3, 3}, wired(options_for("online")), stream); },
              throws<NonFiniteLoss>("step 4"));
}

}  // namespace
}  // namespace millrace::test
