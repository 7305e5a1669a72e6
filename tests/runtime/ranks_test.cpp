// What only several processes can show. CTest runs these with MILLRACE_TEST_RANKS=3, beside those
// tests of the schedules, cuts and replicas that need no change for it.

#include "tests/support/ranks.h"

#include <millrace/balance.h>
#include <millrace/error.h>

#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>

#include <cmath>
#include <csignal>

#include "runtime/comm/control_channel.h"
#include "tests/support/audit.h"
#include "tests/support/checks.h"
#include "tests/support/folder.h"

namespace millrace::test {
namespace {

class Ranks : public testing::Test {
 protected:
  void SetUp() override {
    if (rank_count() != 3) {
      GTEST_SKIP() << "needs MILLRACE_TEST_RANKS=3";
    }
  }

  [[nodiscard]] Options alone() const {
    Options options = options_;
    options.alone = true;
    return options;
  }

  Options options_ = options_for("online");
  const Plan plan_{{3, 4, 3}};
  const std::vector<Batch> stream_ = image_batches(std::vector(9, 4));
};

TEST_F(Ranks, TakeTheWeightsDataAndLaterChangesOfRank0) {
  const auto exercise = [&](const Options& options, bool is_heard) {
    const Net net = conv_net();
    if (!is_heard) {
      std::ranges::for_each(net.parameters(), [](const Tensor& w) { w.variable_data().zero_(); });
    }
    Pipeline pipeline(net, plan_, options);
    const std::vector<Batch> stream = is_heard ? stream_ : std::vector<Batch>(stream_.size());
    train(pipeline, stream);
    if (is_heard) {
      net.parameters().back().variable_data().mul_(2);
      net.parameters(6, 7).front().set_requires_grad(false);
      net.set_training(4, false);
    }
    pipeline.set_lr(is_heard ? 0.01 : 7);
    train(pipeline, stream);
    return net.state();
  };
  EXPECT_TRUE(identical(shared(exercise(options_, rank() == 0)), exercise(alone(), true)));
}

TEST_F(Ranks, GiveResultsWeightsTimesAndTheTraceToRank0) {
  options_.trace = true;
  const Net net = conv_net();
  const Net twin = conv_net();
  Pipeline pipeline(net, plan_, options_);
  Pipeline reference(twin, plan_, alone());
  for (const auto& [input, target] : stream_) {
    EXPECT_EQ(pipeline.push(input, target), reference.push(input, target));
  }
  const auto& [input, target] = stream_[0];
  EXPECT_EQ(pipeline.evaluate(input, target).loss, reference.evaluate(input, target).loss);
  const State weights = pipeline.weights();
  EXPECT_EQ(pipeline.stats().completed, 9);
  if (rank() > 0) {
    EXPECT_THAT(weights, testing::IsEmpty());
    EXPECT_FALSE(pipeline.pop(std::chrono::hours(1)));
    return;
  }
  EXPECT_TRUE(identical(weights, reference.weights()));
  while (const std::optional<Result> expected = reference.try_pop()) {
    EXPECT_TRUE(near(pipeline.try_pop().value().output, expected->output, 0));
  }
  EXPECT_GT(pipeline.stats().stages.at(2).busy_seconds, 0);
  const Json trace = Json::parse(pipeline.trace());
  EXPECT_EQ(trace.at("traceEvents").size(),
            Json::parse(reference.trace()).at("traceEvents").size());
}

TEST_F(Ranks, PassActivationsWhoseSizeRepeatsAndThenChanges) {
  const auto make = [] { return Net().linear(kWidth, 99).tanh().linear(99, kClasses); };
  const std::vector<Batch> stream = vector_batches({16, 16, 16, 16, 20, 16, 16, 16, 1, 20, 20, 20});
  for (const char* schedule : {"online", "1f1b"}) {
    EXPECT_TRUE(follows_its_rule(make, {1, 1, 1}, options_for(schedule), stream));
  }
}

TEST_F(Ranks, FollowWithoutALoopOfTheirOwnAndResumeInOneProcess) {
  options_.optimizer = Adam{.lr = 0.01};
  const Net net = conv_net();
  Pipeline pipeline(net, plan_, options_);
  if (rank() > 0) {
    pipeline.follow();
    return;
  }
  EXPECT_THAT([&] { pipeline.follow(); }, throws<InvalidArgument>("another rank than 0"));
  const ScratchFolder folder;
  train(pipeline, stream_);
  pipeline.save(folder.path());
  train(pipeline, stream_);
  const State whole = net.state();

  const Net resumed = conv_net();
  Pipeline one_process(resumed, plan_, alone());
  for (Pipeline* each : {&one_process, &pipeline}) {
    each->load(folder.path());
    train(*each, stream_);
  }
  EXPECT_TRUE(identical(resumed.state(), whole));
  EXPECT_TRUE(identical(net.state(), whole));
}

TEST_F(Ranks, StayForTheResultsThatRank0HasYetToPop) {
  Pipeline pipeline(conv_net(), plan_, options_);
  pipeline.push(stream_[0].input, stream_[0].target);
  if (rank() == 0) {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    pipeline.pop(std::chrono::minutes(1)).value();
    EXPECT_EQ(pipeline.stats().completed, 1);
  }
}

TEST_F(Ranks, AllThrowWhatRank0RefusesAndGoOn) {
  Pipeline pipeline(conv_net(), plan_, options_);
  EXPECT_THAT([&] { pipeline.push(stream_[0].input, image_batch(3).target); },
              throws<InvalidArgument>("has 4 samples"));
  EXPECT_THAT([&] { pipeline.load("/nonexistent"); }, throws<InvalidArgument>("no checkpoint"));
  EXPECT_EQ(pipeline.push(stream_[0].input, stream_[0].target), 0);
  pipeline.drain();
}

TEST_F(Ranks, AllThrowTheFailureOfAnyStageAndCanStartAnew) {
  for (const std::string& schedule : kPipelined) {
    for (int stage = 0; stage < 3; ++stage) {
      Net net;
      for (int layer = 0; layer < 3; ++layer) {
        net.linear(kWidth, kWidth).map([=, calls = 0](const Tensor& x) mutable {
          return layer == stage && ++calls > 5 ? x.mm(x) : x;
        });
      }
      Pipeline pipeline(net, {{2, 2, 2}}, options_for(schedule));
      const std::string place = testing::PrintToString(stage) + ", layer '" +
                                testing::PrintToString(2 * stage + 1) + "', failed in forward";
      EXPECT_THAT([&] { train(pipeline, vector_batches(std::vector(20, 4))); },
                  throws<StageError>("stage " + place));
      EXPECT_THAT([&] { pipeline.drain(); }, throws<StageError>(place));
    }
  }
}

TEST_F(Ranks, AllThrowAtALossThatIsNotFinite) {
  stream_[4].input.tensor().fill_(NAN);
  Pipeline pipeline(conv_net(), plan_, options_);
  EXPECT_THAT([&] { train(pipeline, stream_); }, throws<NonFiniteLoss>("at step 5"));
}

TEST_F(Ranks, AreRefusedIfTheyDifferAndTheDifferenceIsNamed) {
  const bool is_odd = rank() == 2;
  const auto refusal = [](const Net& net, const Plan& plan, const Options& options) {
    return [=] { const Pipeline pipeline(net, plan, options); };
  };
  Options other = options_;
  other.optimizer = SGD{.lr = 0.05, .momentum = is_odd ? 0.5 : 0.9};
  EXPECT_THAT(refusal(mlp(), {{2, 3}}, other),
              throws<InvalidArgument>("differs: optimizer.momentum is 0.5 there, but 0.9"));
  EXPECT_THAT([&] { balance(mlp(), vector_batch(4), other); },
              throws<InvalidArgument>("optimizer.momentum"));
  EXPECT_THAT(refusal(mlp(), {{is_odd ? 1 : 2, -1}}, options_),
              throws<InvalidArgument>("the plan's balance is [1,4] there, but [2,3] on rank 0"));
  EXPECT_THAT(refusal(mlp(3, is_odd ? at::kFloat : at::kDouble), {{2, 3}}, options_),
              throws<InvalidArgument>("'0.weight' is Float [6, 6] there"));
  EXPECT_THAT(refusal(mlp(is_odd ? 2 : 3), {{2, 3}}, options_),
              throws<InvalidArgument>("in rank 2 (on "));
}

TEST_F(Ranks, FailIfOneMakesAnotherCall) {
  Pipeline pipeline(conv_net(), plan_, options_);
  const auto stray = [&] {
    rank() == 1 ? pipeline.drain() : pipeline.set_lr(0.1);
    train(pipeline, stream_);
  };
  EXPECT_THAT(stray, throws<Error>("is in drain(), but rank 0 in set_lr()"));
}

TEST_F(Ranks, GetOnePlanFromRank0sSampleWithoutATrace) {
  options_.schedule = "1f1b";
  options_.stages = 0;
  for (const bool weighs_replicas : {false, true}) {
    options_.auto_replicas = weighs_replicas;
    const Net net = conv_net();
    const Plan plan = balance(net, rank() == 0 ? image_batch(8) : Batch(), options_);
    EXPECT_TRUE(identical(net.state(), conv_net().state()));
    EXPECT_GT(plan.step_seconds, 0);
    EXPECT_TRUE(weighs_replicas ? plan.stages() * plan.replicas <= 3 : plan.stages() == 3);
    EXPECT_EQ(Pipeline(net, plan, options_).plan(), plan);
  }
  EXPECT_THAT([&] { balance(conv_net(), vector_batch(8), options_); },
              throws<InvalidArgument>("the model fails"));
}

TEST_F(Ranks, PassTensorsOfAnyKindAndSizeWithTheirStrides) {
  at::manual_seed(0);
  const Tensor block = at::randn({3, 40, 5, 7});
  Tensors tensors{block.contiguous(at::MemoryFormat::ChannelsLast),
                  block.narrow(1, 3, 20).transpose(0, 3),
                  block.select(1, 0).unsqueeze(0).expand({9, -1, -1, -1}),
                  block.unfold(1, 4, 1),
                  block.to(at::kBFloat16),
                  block.to(at::kComplexFloat).mul(c10::complex<float>(0, 1)).conj(),
                  block.gt(0),
                  block.sum(),
                  block.narrow(2, 0, 0),
                  at::randn({5'000'000})};
  // Enough for the header to need a second transfer.
  tensors.resize(100, block[0][0]);
  State state{{"undefined", {}}};
  for (const Tensor& tensor : tensors) {
    state[std::to_string(state.size())] = tensor;
  }
  for (const auto& [name, tensor] : shared(state)) {
    const Tensor& sent = state.at(name);
    ASSERT_EQ(tensor.defined(), sent.defined());
    EXPECT_TRUE(!sent.defined() || (tensor.equal(sent) && tensor.strides() == sent.strides()))
        << name;
  }
}

struct Greeting {
  std::string text;
  std::optional<Tensor> tensor;

  friend auto fields_of(Greeting& self) { return std::tie(self.text, self.tensor); }
};

TEST_F(Ranks, GetMessagesByTypeAlsoFromBeforeTheyOpenedTheChannel) {
  World& world = *world_of({});
  ControlChannel earlier(world);
  if (rank() == 0) {
    ControlChannel channel(world);
    channel.broadcast(Greeting{"hello", at::ones({3})});
    channel.broadcast(7);
    channel.broadcast(8);
    earlier.broadcast(true);
    return;
  }
  // A link keeps the order, so the other channel's messages have arrived by now.
  EXPECT_TRUE(earlier.receive<bool>(0));
  ControlChannel channel(world);
  const Greeting greeting = std::get<Greeting>(channel.receive_any<int, Greeting>(0));
  EXPECT_EQ(greeting.text, "hello");
  EXPECT_TRUE(greeting.tensor.value().equal(at::ones({3})));
  EXPECT_EQ(channel.receive<int>(0), 7);
  EXPECT_THAT([&] { channel.receive<Greeting>(0); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("in another call than rank 0")));
}

TEST_F(Ranks, AllThrowAChannelsFailureAsTheClassThatItHad) {
  const auto expect_everywhere = []<class Failure>(const Failure& failure) {
    ControlChannel channel(*world_of({}));
    if (rank() == 2) {
      channel.fail(std::make_exception_ptr(failure));
    }
    EXPECT_THAT([&] { channel.receive<int>(rank() == 0 ? 1 : 0); },
                testing::ThrowsMessage<Failure>("the cause"));
  };
  expect_everywhere(OutOfMemory("the cause", 1, "layer"));
  expect_everywhere(StageError("the cause", 1, "layer"));
  expect_everywhere(DoesNotFit("the cause"));
  expect_everywhere(InvalidArgument("the cause"));
  expect_everywhere(NonFiniteLoss("the cause", 3));
  expect_everywhere(NonFiniteState("the cause"));
  expect_everywhere(RankLost("the cause", 2));
}

TEST_F(Ranks, EndATransferThatIsHalfDoneWhenTheyClose) {
  if (rank() == 2) {
    return;
  }
  const std::unique_ptr<ProcessGroup> group = world_of({})->connect("half done", {0, 1});
  const Tensors large{at::zeros({16 << 20})};
  const std::jthread closer([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    group->close();
  });
  const auto go_on = [&] {
    while (true) {
      rank() == 0 ? group->exchange(large, {}) : group->exchange({}, large);
    }
  };
  EXPECT_ANY_THROW(go_on());
}

TEST_F(Ranks, SurviveWritingToAConnectionThatHasClosed) {
  world_of({});
  EXPECT_EQ(std::raise(SIGPIPE), 0);
}

/// Those of this process, as the audit notes them.
std::vector<Audit::Crossing> crossings_of(const PipelineSpec& spec,
                                          const StepProgram& step_program) {
  const Placement& placement = spec.placement;
  const Topology& topology = spec.topology;
  std::vector<Audit::Crossing> crossings;
  for (const auto& [replica, stage, action] :
       order_transfers(topology, step_program.replica_programs)) {
    std::set<int> ranks{placement.ranks[placement.worker_of(replica, stage)]};
    const bool is_own_action = ranks.contains(placement.rank);
    const bool reduces = action->op == Op::reduce;
    for (int other = 0; other < placement.replicas; ++other) {
      ranks.insert(
          placement.ranks[reduces ? placement.worker_of(other, stage)
                                  : placement.worker_of(replica, peer_of(topology, *action))]);
    }
    // Under partime, a stage has no gradient to pass on until one has reached it.
    const auto has_a_tensor = [&](const MessageId& id) {
      return spec.schedule != &kPartime || id.kind != MessageKind::gradient ||
             id.batch >= std::int64_t{2} * (topology.stages - 1 - id.from);
    };
    const std::size_t out = std::ranges::count_if(action->out, has_a_tensor);
    const std::size_t in = std::ranges::count_if(action->in, has_a_tensor);
    if (ranks.size() > 1 && ranks.contains(placement.rank) && (reduces || out + in > 0)) {
      crossings.push_back({.ranks = {ranks.begin(), ranks.end()},
                           .sends = is_own_action ? out : in,
                           .receives = is_own_action ? in : out});
    }
  }
  return crossings;
}

TEST_F(Ranks, IssueTransfersOnAGpuFromOneThreadInTheCheckersOrder) {
  const std::vector<Batch> stream = vector_batches(std::vector(7, 5));
  for (const std::string& schedule : kPipelined) {
    Options options = options_for(schedule);
    const bool accumulates = find_schedule(schedule).accumulates;
    options.devices = {"cuda"};
    options.replicas = accumulates ? 2 : 1;
    options.microbatches = accumulates ? 5 : 1;
    const Plan plan = plan_for(options, {2, 2, 2, 1});
    const Net net = mlp(4);
    Audit audit({.gpus = 1});
    lead_or_follow(net, plan, options, audit, [&](Engine& engine) { train(engine, stream); });

    const PipelineSpec spec(flatten(net), plan, options, {audit, world_of(options)});
    std::vector<Audit::Crossing> expected;
    StepProgram step_program;
    for (int batch = 0; batch <= std::ssize(stream); ++batch) {
      const Call call{batch < std::ssize(stream) ? Call::Kind::train : Call::Kind::drain,
                      options.microbatches};
      step_program = step_program_of(*spec.schedule, spec.topology, call,
                                     batch == 0 ? nullptr : &step_program);
      std::ranges::move(crossings_of(spec, step_program), std::back_inserter(expected));
    }
    const Audit::Counts counts = Audit::take_counts();
    ASSERT_GT(counts.crossings.size(), expected.size());
    // The connections' greetings come first, from the caller's thread.
    EXPECT_TRUE(std::equal(expected.rbegin(), expected.rend(), counts.crossings.rbegin()))
        << schedule;
    EXPECT_EQ(counts.threads_using_communicators, 2);
    EXPECT_EQ(counts.worker_synchronizations, 0);
    EXPECT_THAT(Audit::findings(), testing::IsEmpty());
  }
}

TEST_F(Ranks, MakeTheirCommunicatorsOnceUnlessAPipelineEndsMidStream) {
  options_.devices = {"cuda"};
  Audit audit({.gpus = 1});
  const auto communicators_for = [&](bool drains) {
    const Net net = mlp();
    lead_or_follow(net, {{1, 2, 2}}, options_, audit, [&](Engine& engine) {
      for (const auto& [input, target] : vector_batches({4, 4, 4})) {
        engine.push(input, target);
        engine.pop(std::chrono::minutes(1));
      }
      if (drains) {
        engine.drain();
      }
    });
    return Audit::take_counts().communicators_made;
  };
  const int neighbours = rank() == 1 ? 2 : 1;
  EXPECT_EQ(communicators_for(true), neighbours);
  EXPECT_EQ(communicators_for(true), 0);
  EXPECT_EQ(communicators_for(false), 0);
  EXPECT_EQ(communicators_for(true), neighbours);
  EXPECT_THAT(Audit::findings(), testing::IsEmpty());
}

TEST_F(Ranks, PublishNoResultOfAnAbortedTransfer) {
  options_.devices = {"cuda"};
  const std::vector<Batch> stream = vector_batches({4, 4});
  // The middle rank would pass its unwritten buffer on, and the last one would publish it.
  for (const int victim : {1, 2}) {
    Audit::Settings settings{.gpus = 1};
    if (rank() == victim) {
      // The greetings, and the first batch.
      settings.exchanges_until_abort = (victim == 1 ? 2 : 1) + 1;
    }
    Audit audit(settings);
    const auto use = [&](Engine& engine) {
      engine.push(stream[0].input);
      EXPECT_TRUE(engine.pop(std::chrono::minutes(1)));
      engine.push(stream[1].input);
      EXPECT_THAT([&] { engine.pop(std::chrono::minutes(1)); }, throws<Error>("has aborted"));
      engine.weights();
    };
    EXPECT_THAT([&] { lead_or_follow(mlp(), {{1, 2, 2}}, options_, audit, use); },
                throws<Error>("has aborted"));
  }
}

TEST_F(Ranks, WouldShowAMissingWaitForATransfer) {
  options_.devices = {"cuda"};
  using Role = Audit::Role;
  for (const auto& dropped :
       {std::pair{Role::transfer, Role::compute}, std::pair{Role::compute, Role::transfer}}) {
    Audit audit({.gpus = 1, .dropped_wait = dropped});
    lead_or_follow(conv_net(), plan_, options_, audit,
                   [&](Engine& engine) { train(engine, stream_); });
    EXPECT_THAT(Audit::findings(), testing::Not(testing::IsEmpty()));
  }
}

}  // namespace
}  // namespace millrace::test
