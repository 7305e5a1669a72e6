#include <gmock/gmock.h>

#include <string>
#include <vector>

#include "experiments/cli/command_line.h"
#include "experiments/cli/flags.h"
#include "experiments/training/pipeline_options.h"
#include "tests/experiments/helpers.h"

namespace millrace::experiments {
namespace {

class ConfigFile : public FolderTest {
 protected:
  Config load(const std::string& text, std::vector<std::string> flags = {},
              Program program = Program::train) {
    flags.push_back("--config=" + write("a.yaml", text).string());
    return parse_flags(program, flags).value();
  }
};

TEST_F(ConfigFile, MeansWhatTheFlagsMeanHoweverItIsWritten) {
  const Json expected = flags_json(
      Program::train, load("format-version: 1", {"--batch-size=64", "--lr=0.001", "--normalize",
                                                 "--balance=3,-1", "--epochs=2", "--tf32=off"}));
  for (
      const char* text :
      {"batch-size: 64\nlr: 1e-3\nnormalize: true\nbalance: [3, -1]\nepochs: 2\ntf32: "
       "off\naugment: false",
       "\xef\xbb\xbf"
       "batch_size: 64\r\nlr: 1.0E-3 # rate\r\nnormalize: yes\r\nbalance:\r\n  - 3\r\n  - "
       "-1\r\nmax_epochs: 2\r\ntf32: false\r\n",
       "---\nformat_version: 1\n'batch-size': \"64\"\nlr: .001\nnormalize: True\nbalance: "
       "3,-1\nepochs: 2\ntf32: Off\naugment: no\n...\n",
       R"({"batch_size": 64, "lr": 0.001, "normalize": true, "balance": [3, -1], "epochs": 2, "tf32": "off"})"}) {
    EXPECT_EQ(flags_json(Program::train, load(text)), expected) << text;
  }
}

TEST_F(ConfigFile, FlagsWin) {
  const Config config =
      load("lr: 0.5\nsteps: 9\naugment: true\noptimizer: sgd\nmomentum: 0.9\nseed: 3",
           {"--lr=0.25", "--max_epochs=4", "--augment=false", "--optimizer", "adam"});
  EXPECT_EQ(config.lr, 0.25);
  EXPECT_EQ(config.epochs, 4);
  EXPECT_EQ(config.steps, std::nullopt);
  EXPECT_FALSE(config.augment);
  EXPECT_EQ(config.momentum, std::nullopt);
  EXPECT_EQ(config.seed, 3);
}

TEST_F(ConfigFile, ItsPipelineGivesWayToThatOfTheFlags) {
  const std::string exact = "schedule: interleaved\nmicrobatches: 8\nchunks: 3";
  EXPECT_EQ(load(exact, {"--schedule=online"}).microbatches, std::nullopt);
  EXPECT_EQ(load(exact, {"--schedule=gpipe"}).microbatches, 8);
  EXPECT_EQ(load(exact, {"--schedule=gpipe"}).chunks, std::nullopt);
  EXPECT_THAT(load("balance: [3, 3, -1]", {"--stages=2"}).balance, testing::IsEmpty());
  EXPECT_THAT(load("balance: [3, 3, -1]", {"--stages=3"}).balance, testing::ElementsAre(3, 3, -1));
  EXPECT_EQ(load("stages: 4", {"--balance=4,-1"}).stages, std::nullopt);
  EXPECT_EQ(load("stages: 4", {"--balance=equal"}).stages, 4);
}

TEST_F(ConfigFile, ARefusalNamesTheLineAndTheKey) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"lr: 1\nbatchsize: 4",
       "a.yaml:2: the key 'batchsize' is unknown; the nearest is 'batch-size'"},
      {"learning_rate: 4", "the nearest is 'lr'"},
      {"config: a.yaml", "is unknown"},
      {"\n\nlr: fast", "a.yaml:3: --lr cannot be 'fast'"},
      {"normalize: maybe", "a.yaml:1"},
      {"epochs: 1\nmax_epochs: 2", "a.yaml:2: 'max_epochs' is set a second time"},
      {"lr:", "'lr' needs a value"},
      {"optimizer:\n  name: sgd", "'optimizer' needs a value"},
      {"lr: [1", "not valid YAML"},
      {"lr: " + std::string(100'000, '['), "not valid YAML"},
      {"# nothing", "is empty"},
      {"- lr", "one YAML document"},
      {"lr: 1\n---\nlr: 2", "one YAML document"},
      {"format-version: 2", "a newer millrace"},
      {"momentum: 0.9", "--optimizer sgd"}};
  for (const auto& each : cases) {
    EXPECT_THAT([&] { load(each.first); }, is_refused_with(each.second)) << each.first;
  }
}

TEST_F(ConfigFile, EveryRecipeServesTheProgramsThatTrainAndTest) {
  int recipes = 0;
  for (const std::filesystem::path& file : std::filesystem::directory_iterator(MILLRACE_RECIPES)) {
    for (const Program program : {Program::train, Program::compare, Program::eval}) {
      EXPECT_NE(parse_flags(program, {"--config-file", file}).value().model, Config().model)
          << file;
    }
    ++recipes;
  }
  EXPECT_EQ(recipes, 5);
}

TEST_F(ConfigFile, AMicroBatchLimitDecidesTheMicroBatchesAndAdadeltaItsRate) {
  const Config config =
      load("schedule: 1f1b\nbatch-size: 250\nmax-microbatch-size: 32\noptimizer: adadelta");
  EXPECT_EQ(microbatches_of(config), 8);
  EXPECT_EQ(config.lr, 1);
}

}  // namespace
}  // namespace millrace::experiments
