// Saving and loading: the same run under any cut, and never half of one.

#include <millrace/error.h>

#include <ATen/ops/zeros_like.h>
#include <sys/resource.h>

#include <cmath>
#include <csignal>
#include <fstream>

#include "runtime/engine/checkpoint_store.h"
#include "runtime/util/crc32c.h"
#include "runtime/util/file.h"
#include "tests/support/checks.h"
#include "tests/support/folder.h"

namespace millrace::test {
namespace {

namespace fs = std::filesystem;

Net dropout_net(at::ScalarType type, std::uint64_t seed) {
  return Net(type, seed)
      .conv(2, 3)
      .batch_norm(3)
      .dropout(0.3)
      .conv(3, 3)
      .flatten()
      .linear(48, kWidth)
      .dropout(0.2)
      .linear(kWidth, kClasses);
}

/// Depends on its count, and keeps state both of the weight's shape and of another.
const CustomOptimizer kAveraging{.lr = 0.05, .update = [](const ParameterUpdate& update) {
                                   if (update.step == 1) {
                                     update.state["sum"] = at::zeros_like(update.weight);
                                     update.state["size"] = update.gradient.norm().add(1);
                                   }
                                   const Tensor& sum = update.state.at("sum").add_(update.gradient);
                                   update.weight.sub_(sum.div(update.state.at("size")),
                                                      update.lr / static_cast<double>(update.step));
                                 }};

class Resuming : public PerSchedule {
 protected:
  /// Trains, saves and trains on under one plan; a pipeline under the other loads and trains on.
  std::pair<State, State> both_ways(const std::function<Net(std::uint64_t seed)>& make,
                                    const Plan& first, const Plan& second,
                                    const std::vector<Batch>& stream) {
    options_.seed = 7;
    options_.lr_schedule = [](std::int64_t step) { return 1 / static_cast<double>(step + 2); };
    const Net kept = make(0);
    Pipeline pipeline(kept, first, options_);
    pipeline.set_lr(0.04);
    pipeline.push(stream[0].input);
    for (const auto& [input, target] : stream) {
      pipeline.push(input, target);
    }
    pipeline.save(folder_.path() / "a" / "b", "mine");
    train(pipeline, stream);

    Options other_seed = options_;
    other_seed.seed = 8;
    const Net loaded = make(1);
    Pipeline resumed(loaded, second, other_seed);
    train(resumed, {stream[1]});
    const Checkpoint checkpoint = resumed.load(folder_.path() / "a" / "b");
    EXPECT_EQ(checkpoint.steps, std::ssize(stream));
    EXPECT_EQ(checkpoint.notes, "mine");
    EXPECT_EQ(checkpoint.plan, pipeline.plan());
    train(resumed, stream);
    EXPECT_EQ(resumed.stats().pushed, pipeline.stats().pushed);
    return {loaded.state(), kept.state()};
  }

  ScratchFolder folder_;
};
INSTANTIATE_TEST_SUITE_P(All, Resuming, testing::ValuesIn(kPipelined), name_of_schedule);

TEST_P(Resuming, GivesTheSameBitsWithEachOptimizer) {
  const auto stream =
      batches(std::vector(6, 8), [](int rows) { return image_batch(rows, at::kFloat); });
  Plan plan = plan_for(options_, {2, 2, 2, 2});
  plan.channels_last = true;
  for (const Optimizer& optimizer :
       {options_.optimizer, Optimizer(Adam{}), Optimizer(Adadelta{}), Optimizer(kAveraging)}) {
    options_.optimizer = optimizer;
    const auto [resumed, uninterrupted] =
        both_ways([](auto seed) { return dropout_net(at::kFloat, seed); }, plan, plan, stream);
    EXPECT_TRUE(identical(resumed, uninterrupted)) << optimizer.index();
  }
}

using ResumingElsewhere = Resuming;
INSTANTIATE_TEST_SUITE_P(Exact, ResumingElsewhere, testing::ValuesIn(kSynchronous),
                         name_of_schedule);

TEST_P(ResumingElsewhere, AtFourStagesThenOneTwoOrThree) {
  const int chunks = GetParam() == "interleaved" ? 2 : 1;
  for (const Optimizer& optimizer : {options_.optimizer, Optimizer(AdamW{})}) {
    options_.optimizer = optimizer;
    for (const int stages : {1, 2, 3}) {
      const auto plan = [&](int layers, int count) {
        return Plan{.balance = even_balance(layers, count * chunks), .chunks = chunks};
      };
      const auto [resumed, uninterrupted] =
          both_ways([](auto seed) { return dropout_net(at::kDouble, seed); }, plan(8, 4),
                    plan(8, stages), image_batches({8, 8, 8}));
      EXPECT_TRUE(near(resumed, uninterrupted)) << stages;
      const auto [tied, still_tied] = both_ways([](auto) { return tied_net(); }, plan(6, 2),
                                                plan(6, stages), batches({8, 8, 8}, token_batch));
      EXPECT_TRUE(near(tied, still_tied)) << stages;
    }
  }
}

class Checkpoints : public testing::Test {
 protected:
  void SetUp() override {
    train(pipeline_, stream_);
    pipeline_.save(folder_);
    saved_ = net_.state();
    train(pipeline_, stream_);
  }

  void expect_refusal(const std::string& cause) {
    const State before = net_.state();
    EXPECT_THAT([&] { pipeline_.load(folder_); }, throws<InvalidArgument>(cause));
    EXPECT_TRUE(identical(net_.state(), before));
  }

  void expect_the_first_to_open() {
    pipeline_.load(folder_);
    EXPECT_TRUE(identical(net_.state(), saved_));
  }

  ScratchFolder scratch_;
  const fs::path& folder_ = scratch_.path();
  Net net_ = conv_net();
  std::vector<Batch> stream_ = image_batches({4, 4});
  Pipeline pipeline_{net_, {.balance = {5, 5}}, options_for("online")};
  State saved_;
};

TEST_F(Checkpoints, ADamagedFileIsNamedAndNothingIsLoaded) {
  const std::vector<fs::path> files = checkpoint_files(folder_);
  ASSERT_EQ(files.size(), 3);
  for (const fs::path& file : files) {
    const std::string sound = io::read_file(file);
    std::vector<std::string> damaged{"", sound.substr(0, sound.size() / 2)};
    for (std::size_t place = 0; place < sound.size() - 1; place += (sound.size() / 97) + 1) {
      damaged.push_back(sound);
      damaged.back()[place] ^= 1;
    }
    for (const std::string& content : damaged) {
      std::ofstream(file, std::ios::binary) << content;
      expect_refusal(file.string());
    }
    fs::remove(file);
    expect_refusal(file.filename().string());
    io::write_atomically(file, sound);
  }
  expect_the_first_to_open();
}

TEST_F(Checkpoints, AnotherModelOrOptimizerIsRefused) {
  Options options = options_for("1f1b");
  EXPECT_THAT([&] { Pipeline(mlp(), {.balance = {5}}, options).load(folder_); },
              throws<InvalidArgument>("its '0.weight' is Double [3, 2, 3, 3]"));
  EXPECT_THAT([&] { Pipeline(conv_net(at::kFloat), {.balance = {10}}, options).load(folder_); },
              throws<InvalidArgument>("the model's is Float"));
  options.optimizer = Adam{};
  EXPECT_THAT([&] { Pipeline(conv_net(), {.balance = {10}}, options).load(folder_); },
              throws<InvalidArgument>("its optimizer is sgd"));

  const Net only_inferring = conv_net();
  Pipeline(only_inferring, {.balance = {10}}, {}).load(folder_);
  EXPECT_TRUE(identical(only_inferring.state(), saved_));
}

TEST_F(Checkpoints, NonFiniteStateLeavesTheLastOne) {
  for (const double bad : {std::nan(""), HUGE_VAL}) {
    net_.parameters().back().variable_data().fill_(bad);
    EXPECT_THAT([&] { pipeline_.save(folder_); }, throws<NonFiniteState>("is not finite"));
    expect_the_first_to_open();
  }
}

TEST_F(Checkpoints, AFailedWriteLeavesTheLastOne) {
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  rlimit usual{};
  ::getrlimit(RLIMIT_FSIZE, &usual);
  const std::string long_notes(100'000, 'x');
  // With the second, only the manifest is too large.
  for (const rlim_t bytes : {100, 90'000}) {
    const rlimit tight{bytes, usual.rlim_max};
    ::setrlimit(RLIMIT_FSIZE, &tight);
    EXPECT_THAT([&] { pipeline_.save(folder_, long_notes); }, throws<Error>("cannot write"));
    ::setrlimit(RLIMIT_FSIZE, &usual);
    expect_the_first_to_open();
    train(pipeline_, stream_);
  }
  static_cast<void>(std::signal(SIGXFSZ, handler));
}

TEST_F(Checkpoints, SavingClearsWhatAKilledOneLeftAndNothingElse) {
  for (const char* name : {"weights-2.safetensors", ".optimizer-2.safetensors.7-0.tmp", "notes.txt",
                           "weights-best.safetensors"}) {
    std::ofstream(folder_ / name) << "half";
  }
  expect_the_first_to_open();
  pipeline_.save(folder_);
  std::vector<std::string> names;
  for (const fs::path& file : fs::directory_iterator(folder_)) {
    names.push_back(file.filename());
  }
  EXPECT_THAT(names, testing::UnorderedElementsAre("checkpoint.json", "weights-2.safetensors",
                                                   "optimizer-2.safetensors", "notes.txt",
                                                   "weights-best.safetensors"));
}

TEST_F(Checkpoints, CanBeLookedAtWithoutAPipeline) {
  EXPECT_FALSE(find_checkpoint(folder_ / "absent"));
  EXPECT_EQ(find_checkpoint(folder_).value().steps, 2);
}

TEST(Crc32c, GivesThePublishedCheckValueInAnyChunks) {
  EXPECT_EQ(crc32c("123456789"), 0xe3069283);
  EXPECT_EQ(crc32c("456789", crc32c("123")), 0xe3069283);
}

}  // namespace
}  // namespace millrace::test
