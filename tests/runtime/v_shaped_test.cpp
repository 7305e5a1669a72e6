// `zbv` and `v-half` against one stage, which the other tests hold against the plain loop.

#include <millrace/millrace.h>

#include <gmock/gmock.h>

#include "tests/support/checks.h"
#include "tests/support/ranks.h"

namespace millrace::test {
namespace {

class VShaped : public testing::TestWithParam<std::string> {
 protected:
  void expect_accumulation(Net (*make)(), const std::vector<int>& balance,
                           const std::vector<Batch>& stream, const Options& given) {
    Options options = given;
    options.schedule = GetParam();
    options.chunks = 2;
    Options one_stage = given;
    one_stage.replicas = 0;
    EXPECT_TRUE(
        near(trained(make(), balance, options, stream), trained(make(), {-1}, one_stage, stream)));
  }

  Options options_ = options_for("sequential");
};

INSTANTIATE_TEST_SUITE_P(Both, VShaped, testing::Values("zbv", "v-half"), name_of_schedule);

TEST_P(VShaped, EqualsAccumulationWithAnyNumberOfMicrobatches) {
  for (const int microbatches : {1, 3, 7}) {
    options_.microbatches = microbatches;
    for (const auto& balance : {std::vector{4, 6}, {2, 3, 1, 4}, {1, 2, 1, 2, 2, 2}}) {
      expect_accumulation([] { return conv_net(); }, balance, image_batches({14, 21, 14}),
                          options_);
    }
  }
}

TEST_P(VShaped, ClipsAndRecomputes) {
  options_.microbatches = 4;
  options_.clip_norm = 0.05;
  options_.recompute = true;
  expect_accumulation([] { return conv_net(); }, {2, 3, 1, 4}, image_batches({8, 12}), options_);
}

TEST_P(VShaped, PutsBothEndsOnOneStageAndSaysSoInItsPlan) {
  const Net net = conv_net();
  const Pipeline pipeline(net, {.balance = {1, 2, 1, 2, 2, 2}, .chunks = 2},
                          options_for(GetParam()));
  EXPECT_EQ(pipeline.plan().stage_of(5), 0);
  EXPECT_EQ(pipeline.plan().stage_of(3), 2);
  EXPECT_EQ(plan_from_json(to_json(pipeline.plan())), pipeline.plan());
  EXPECT_TRUE(plan_from_json(R"({"format": "millrace-plan", "format_version": 3, "v_shaped": true,
                                 "balance": [1, 1], "chunks": 2})")
                  .v_shaped);
}

}  // namespace
}  // namespace millrace::test
