#include <millrace/error.h>
#include <millrace/plan.h>

#include "runtime/schedule/plans.h"
#include "tests/support/checks.h"

namespace millrace::test {
namespace {

// Every later release has to open this text.
constexpr const char* kPlanOfFormat1 = R"({
  "format": "millrace-plan", "format_version": 1, "balance": [1, 2], "devices": ["cuda:1"],
  "chunks": 2, "channels_last": true, "layers": ["a", "b.0", "b.1"], "seconds": [0.25, 1e-3]})";

TEST(Plan, OpensFormat1AndSurvivesARoundTrip) {
  const Plan plan{{1, 2}, {"cuda:1"}, 2, true, {"a", "b.0", "b.1"}, {0.25, 0.001}};
  EXPECT_EQ(plan_from_json(kPlanOfFormat1), plan);
  EXPECT_EQ(plan_from_json(std::string("\xEF\xBB\xBF") + kPlanOfFormat1 + "\r\n"), plan);
  EXPECT_EQ(plan_from_json(to_json(plan)), plan);
  EXPECT_EQ(plan_from_json(to_json({.balance = {4}})), Plan{.balance = {4}});
}

TEST(Plan, OpensFormat2AndWritesItOnlyWhereFormat1WillNotDo) {
  const Plan plan{.balance = {1, 2}, .peer_copies = true};
  EXPECT_EQ(plan_from_json(R"({"format": "millrace-plan", "format_version": 2,
                               "balance": [1, 2], "peer_copies": true})"),
            plan);
  EXPECT_EQ(plan_from_json(to_json(plan)), plan);
  EXPECT_THAT(to_json(plan), testing::HasSubstr("\"format_version\": 2"));
  EXPECT_THAT(to_json({.balance = {4}}), testing::HasSubstr("\"format_version\": 1"));
}

TEST(Plan, NamesTheDamagedField) {
  const std::vector<std::array<std::string, 3>> damages{
      {"millrace-plan", "other", "\"format\""},
      {"\"format_version\": 1", "\"format_version\": 4", "newer millrace"},
      {"[1, 2]", "[1, 2.5]", "\"balance\""},
      {"[1, 2]", "[1, 0]", "\"balance\""},
      {"[1, 2]", "[1, 4294967298]", "\"balance\""},
      {"[1, 2]", "[1, 1, 1]", "\"balance\""},
      {"[\"cuda:1\"]", R"(["cpu", "cpu"])", "\"devices\""},
      {"\"chunks\": 2", "\"chunks\": 0", "\"chunks\""},
      {"\"chunks\"", "\"chunk\"", "unknown field \"chunk\""},
      {"true", "\"yes\"", "\"channels_last\""},
      {"\"a\"", "7", "\"layers\""},
      {"0.25, ", "", "\"seconds\""},
      {"]}", "", "not valid"}};
  for (const auto& [good, bad, named] : damages) {
    std::string text = kPlanOfFormat1;
    text.replace(text.find(good), good.size(), bad);
    EXPECT_THAT([&] { plan_from_json(text); }, throws<InvalidArgument>(named)) << text;
  }
}

TEST(Cut, GivesTheRestToMinusOne) {
  EXPECT_THAT(complete_balance({2, -1, 3}, 9), testing::ElementsAre(2, 4, 3));
}

TEST(Cut, RefusesABalanceThatDoesNotAddUp) {
  EXPECT_THAT([] { complete_balance({2, 3}, 9); }, throws<InvalidArgument>("adds up to 5"));
  EXPECT_THAT([] { complete_balance({9, -1}, 9); }, throws<InvalidArgument>("leaves none"));
  EXPECT_THAT([] { complete_balance({-1, -1}, 9); }, throws<InvalidArgument>("more than one"));
  EXPECT_THAT([] { complete_balance({9, 0}, 9); }, throws<InvalidArgument>("0 layers"));
  EXPECT_THAT([] { complete_balance({INT_MAX, INT_MAX, 11}, 9); }, throws<InvalidArgument>("adds"));
}

}  // namespace
}  // namespace millrace::test
