#include <gmock/gmock.h>

#include <cmath>
#include <iterator>
#include <limits>
#include <numbers>
#include <sstream>
#include <string>
#include <vector>

#include "experiments/cli/command_line.h"
#include "experiments/cli/console.h"
#include "experiments/cli/flags.h"
#include "experiments/cli/parsers.h"
#include "experiments/results/summary.h"
#include "experiments/results/terminal.h"
#include "experiments/training/experiment.h"
#include "tests/experiments/helpers.h"

namespace millrace::experiments {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

Config parse(const std::string& line, Program program = Program::train) {
  std::istringstream words(line);
  return parse_flags(program, {std::istream_iterator<std::string>(words), {}}).value();
}

TEST(Flags, UnderscoresStandForDashesInNamesOnly) {
  const Config config = parse("--batch_size=256 --max_epochs 10 --out=my_runs/a_b --no_shuffle");
  EXPECT_EQ(config.batch_size, 256);
  EXPECT_EQ(config.epochs, 10);
  EXPECT_EQ(config.out, "my_runs/a_b");
  EXPECT_TRUE(config.no_shuffle);
}

TEST(Flags, ReadsNumbersAndLists) {
  const Config config = parse(
      "--stages 4 --stages 2 --seed 010 --lr 1e-2 --balance -1,3 --schedule online,1f1b --devices "
      "auto",
      Program::compare);
  EXPECT_EQ(config.stages, 2);
  EXPECT_EQ(config.seed, 10);
  EXPECT_EQ(config.lr, 0.01);
  EXPECT_THAT(config.balance, ElementsAre(-1, 3));
  EXPECT_THAT(config.schedules, ElementsAre("online", "1f1b"));
  EXPECT_THAT(config.devices, testing::IsEmpty());
}

TEST(Flags, ARefusalNamesTheCauseOrTheFix) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"--stages 0", "--stages cannot be '0'"},
      {"--batch-size 1.5", "a whole number"},
      {"--steps 99999999999999999999", "a whole number"},
      {"--seed -1", "--seed cannot be"},
      {"--lr nan", "--lr cannot be"},
      {"--lr -1", "--lr cannot be"},
      {"--lr", "--lr"},
      {"--out --overwrite", "--out needs a value"},
      {"--optimizer rmsprop", "adam, adamw, sgd"},
      {"--schedule zero_bubble", "zero-bubble"},
      {"--schedule online,1f1b", "millrace-compare"},
      {"--balance 3,,4", "layer counts"},
      {"--balance equal", "--stages"},
      {"--momentum 0.9", "--optimizer sgd"},
      {"--gamma 0.5", "--lr-schedule step"},
      {"--stream window --drop-last", "--stream batches"},
      {"--init-partial", "with --init"},
      {"--schedule 1f1b --online-delay 1", "--schedule online"},
      {"--resume", "with --out"},
      {"--resume --out a --overwrite", "beside --resume"},
      {"--download --data a", "--dataset cifar10, mnist"},
      {"--mirror a", "with --download"},
      {"--schedule pipedream --max-microbatch-size 8", "--schedule online or an exact one"},
      {"--schedule 1f1b --max-microbatch-size 8 --microbatches 3", "large enough"},
      {"--stage 4", "'--stage' is not a flag"}};
  for (const auto& each : cases) {
    EXPECT_THAT([&] { parse(each.first); }, is_refused_with(each.second)) << each.first;
  }
  EXPECT_THAT([] { parse("--schedule online,online", Program::compare); }, is_refused_with("once"));
}

TEST(Flags, OneRowServesTheSummaryTheRanksAndTheCheckpoint) {
  const Config config = parse(
      "--warmup-steps 7 --lr 1e-5 --mean 0.5,1 --std 1 --out a --mirror b "
      "--download --dataset mnist --data c --layout channels-last");
  const Json options = flags_json(Program::train, config);
  EXPECT_EQ(options.at("warmup_steps"), 7);
  EXPECT_EQ(options.at("layout"), "channels-last");
  EXPECT_EQ(options.at("out"), "a");
  EXPECT_TRUE(options.at("steps").is_null());
  EXPECT_FALSE(options.contains("mirror"));

  const Json shared = shared_flags(Program::train, config);
  EXPECT_EQ(shared.at("--warmup-steps"), 7);
  EXPECT_FALSE(shared.contains("--out"));

  using testing::Pair;
  EXPECT_THAT(fixed_flags(config),
              testing::IsSupersetOf({Pair("--warmup-steps", "7"), Pair("--lr", "1e-05"),
                                     Pair("--mean", "0.5,1"), Pair("--augment", "off"),
                                     Pair("--freeze", "not given")}));
  EXPECT_FALSE(fixed_flags(config).contains("--epochs"));
}

// The references are the recurrences that torch.optim.lr_scheduler steps through.

constexpr int kSteps = 12;

auto schedule_for(const std::string& flags) {
  return make_lr_schedule(parse(flags), Sampler({.samples = 7, .batch_size = 2}), kSteps);
}

/// LinearLR's factor from step `t - 1` to step `t`.
double linear_lr(int t, double start, double end, int total) {
  return 1 + ((end - start) / ((total * start) + ((t - 1) * (end - start))));
}

TEST(LrSchedule, ConstantIsOne) { EXPECT_EQ(schedule_for("")(kSteps - 1), 1); }

TEST(LrSchedule, LinearIsLinearLR) {
  const auto schedule = schedule_for("--lr-schedule linear");
  double rate = 1;
  for (int t = 0; t < kSteps; rate *= linear_lr(++t, 1, 0, kSteps)) {
    EXPECT_NEAR(schedule(t), rate, 1e-14) << t;
  }
}

TEST(LrSchedule, StepIsStepLRSteppedEachEpoch) {
  const auto schedule = schedule_for("--lr-schedule step --gamma 0.7");
  double rate = 1;
  for (int t = 0; t < kSteps; rate *= ++t % 4 == 0 ? 0.7 : 1) {
    EXPECT_NEAR(schedule(t), rate, 1e-14) << t;
  }
}

TEST(LrSchedule, WarmUpIsLinearLRBeforeCosineAnnealingLR) {
  constexpr int kWarmUp = 4;
  const auto schedule = schedule_for("--lr-schedule cosine --warmup-steps 4");
  double rate = 1.0 / kWarmUp;
  for (int t = 0; t < kWarmUp; rate *= linear_lr(++t, 1.0 / kWarmUp, 1, kWarmUp - 1)) {
    EXPECT_NEAR(schedule(t), rate, 1e-14) << t;
  }
  const auto height = [](int t) { return 1 + std::cos(std::numbers::pi * t / (kSteps - kWarmUp)); };
  rate = 1;
  for (int t = 0; t < kSteps - kWarmUp; ++t) {
    EXPECT_NEAR(schedule(kWarmUp + t), rate, 1e-14) << t;
    rate *= height(t + 1) / height(t);
  }
}

constexpr Progress kQuarter{
    .steps = 25, .total_steps = 100, .samples = 800, .seconds = 25, .loss = 1.5};

TEST(Progress, ALineHasTheRateAndTheTimeLeft) {
  EXPECT_EQ(progress_line("online", kQuarter),
            "online  25%  step 25/100  loss 1.500  32 samples/s  1:15 left");
  EXPECT_EQ(progress_line("online", {.total_steps = 100}), "online   0%  step 0/100");
  EXPECT_EQ(format_duration(59.7), "1:00");
  EXPECT_EQ(format_duration(3723), "1:02:03");
}

TEST(Progress, TheBarNeverWraps) {
  EXPECT_THAT(progress_bar("online", kQuarter, 81), HasSubstr("online [====            ]  25%"));
  for (std::size_t columns = 1; columns < 200; ++columns) {
    EXPECT_LT(progress_bar("online", kQuarter, columns).size(), columns);
  }
}

Summary finished(const std::string& schedule, Status status, double seconds) {
  return {.config = {.schedules = {schedule}},
          .dataset = "shapes",
          .synthetic = true,
          .plan = {.balance = {14}},
          .status = status,
          .state = {.samples_seen = 1000, .train_seconds = seconds},
          .test_samples = 10,
          .test = Score{.loss = 0.25, .accuracy = 0.9}};
}

TEST(Comparison, TheTableShowsSpeedUpsAndDivergence) {
  Comparison comparison{
      .schedules = {"sequential", "online", "partime"},
      .runs = {finished("sequential", Status::completed, 4),
               finished("online", Status::completed, 2), finished("partime", Status::diverged, 1)}};
  comparison.runs.back().diverged_at_step = 7;
  EXPECT_EQ(comparison.status(), Status::diverged);
  EXPECT_EQ(comparison_table(comparison),
            "convnet on shapes (synthetic), tested on 10 samples\n"
            "schedule     stages  accuracy      loss  samples/s  speed-up\n"
            "sequential        1    90.00%    0.2500      250.0     1.00x\n"
            "online            1    90.00%    0.2500      500.0     2.00x\n"
            "partime           1  diverged at step 7");
}

TEST(Comparison, ASkippedBaselineIsNoFailureAndGivesNoSpeedUp) {
  const Comparison comparison{.schedules = {"sequential", "online"},
                              .runs = {finished("sequential", Status::skipped, 0),
                                       finished("online", Status::completed, 2)}};
  EXPECT_EQ(comparison.status(), Status::completed);
  EXPECT_EQ(comparison.speed_up(comparison.runs.back()), std::nullopt);
  EXPECT_THAT(comparison_table(comparison), HasSubstr("skipped"));
}

TEST(Summary, IsValidJsonWhateverItHolds) {
  Summary summary = finished("online", Status::diverged, 1);
  summary.test->loss = std::numeric_limits<double>::quiet_NaN();
  summary.config.out = "latin-\xe9";
  EXPECT_THAT(to_json(summary), HasSubstr("\"test_loss\": null"));
  EXPECT_THAT(to_json(summary), HasSubstr("latin-\uFFFD"));
}

TEST(Quantities, TakeTheUnitsThatPeopleWrite) {
  for (const auto& [text, bytes] : {std::pair{"512MiB", 512 << 20},
                                    {"1.5 GB", 1'500'000'000},
                                    {"2g", 2'000'000'000},
                                    {"64kib", 65536},
                                    {"1e6", 1'000'000}}) {
    EXPECT_EQ(parse_bytes(text), bytes) << text;
  }
  for (const char* text : {"25GB/s", "25 GBps", "200Gbit/s", "200Gb/s", "200Gbps", "25e9", "25G"}) {
    EXPECT_EQ(parse_bandwidth(text), 25e9) << text;
  }
  EXPECT_DOUBLE_EQ(parse_duration("5us"), 5e-6);
  EXPECT_DOUBLE_EQ(parse_share("60%"), 0.6);
  for (const char* text : {"", "0", "-1GB", "nan", "inf", "GB", "1 parsec", "1iB", "1e99"}) {
    EXPECT_THROW(parse_bytes(text), Expected) << text;
  }
  EXPECT_THROW(parse_bandwidth("25"), Expected);
  EXPECT_THROW(parse_share("60"), Expected);
}

}  // namespace
}  // namespace millrace::experiments
