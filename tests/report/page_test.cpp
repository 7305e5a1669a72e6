#include <gmock/gmock.h>

#include <limits>
#include <string>

#include "experiments/results/report/report.h"

namespace millrace::experiments {
namespace {

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();

Metrics row(std::int64_t samples, double seconds, std::optional<Score> train, Score test) {
  return {.samples_seen = samples, .seconds = seconds, .train = train, .test = test};
}

Summary run_with(std::vector<Metrics> tests) {
  return {.config = {.model = "net"},
          .dataset = "shapes",
          .synthetic = true,
          .plan = {.balance = {1, 1}, .devices = {"cpu", "cpu"}, .layers = {"a", "b"}},
          .schedule = "online",
          .status = Status::completed,
          .test = Score{.loss = 0.5},
          .history = {.tests = std::move(tests)}};
}

class Page : public testing::Test {
 protected:
  /// Also checks that no number has gone wrong.
  void render(const auto& results) {
    const std::string page = render_report(results);
    body_ = page.substr(page.find("<body>"));
    for (const char* accident : {"nan", "inf%", "inf ", "inf<", "'inf"}) {
      EXPECT_EQ(count(accident), 0) << accident;
    }
  }

  [[nodiscard]] int count(std::string_view part) const {
    int found = 0;
    for (auto at = body_.find(part); at != std::string::npos; at = body_.find(part, at + 1)) {
      ++found;
    }
    return found;
  }

  std::string body_;
};

TEST_F(Page, OneRowGivesFourChartsWithItsFigures) {
  render(run_with({row(3200, 1.5, Score{0.75, 0.25}, {0.5, 0.625})}));
  EXPECT_EQ(count("class='chart'"), 4);
  EXPECT_EQ(count("online, test: 62.50% after 3,200 samples"), 1);
  EXPECT_EQ(count("online, training: 0.7500 after 1.50 s"), 1);
  EXPECT_EQ(count("synthetic data"), 1);
}

TEST_F(Page, NoRowGivesNoCharts) {
  render(run_with({}));
  EXPECT_EQ(count("class='chart'"), 0);
  EXPECT_EQ(count(">0.5000<"), 1);
}

TEST_F(Page, RegressionHasNoAccuracy) {
  render(run_with({row(32, 1, Score{0.75}, {0.5}), row(64, 2, Score{0.5}, {0.25})}));
  EXPECT_EQ(count("class='chart'"), 2);
  EXPECT_EQ(count("ccuracy"), 0);
}

TEST_F(Page, ALossThatBlowsUpLeavesTheChart) {
  render(run_with({row(32, 1, Score{2, 0.1}, {2, 0.1}), row(64, 2, Score{1, 0.1}, {3e30, 0.1}),
                   row(96, 3, std::nullopt, {kInfinity, 0.1}),
                   row(128, 4, Score{-kNaN, kNaN}, {1.7e308, 0.1})}));
  EXPECT_EQ(count("off the chart, up to 3e+30"), 2);
  EXPECT_EQ(count(">2.0</text>"), 2);
}

TEST_F(Page, ManyRowsDoNotMakeItLarge) {
  std::vector<Metrics> rows;
  for (int step = 1; step <= 20'000; ++step) {
    rows.push_back(row(step, step, Score{1, 0.5}, {1.0 * (step % 7), 0.5}));
  }
  render(run_with(rows));
  EXPECT_LT(body_.size(), 100'000);
  EXPECT_EQ(count("after 20,000 samples"), 4);
}

TEST_F(Page, NamesStayText) {
  using namespace std::string_literals;
  const std::string name = "<x a='b'>\"&{}\0\xff"s;
  const std::string quoted = dump_json(name);
  Summary run = run_with({row(1, 1, Score{1, 1}, {1, 1})});
  run.config.model = run.dataset = run.reason = run.schedule = name;
  run.plan = {.balance = {1}, .devices = {name}, .layers = {name}};
  run.timeline = R"({"traceEvents":[{"tid":1,"name":"thread_name","args":{"name":)" + quoted +
                 R"(}},{"tid":1,"ts":0,"dur":5,"name":)" + quoted + "}]}";
  render(run);
  const std::string as_text = "&#60;x a=&#39;b&#39;&#62;&#34;&#38;{}\uFFFD\uFFFD";
  EXPECT_EQ(count("<h1>" + as_text), 1);
  EXPECT_EQ(count("title='layer " + as_text), 1);
  EXPECT_EQ(count("<title>" + as_text + ": 5.00 µs"), 1);
  EXPECT_EQ(count("<dt>--model</dt><dd>" + as_text), 1);
  EXPECT_EQ(count("x a="), count(as_text));
}

TEST_F(Page, AComparisonListsEveryRunHoweverItEnded) {
  const std::vector<std::string> schedules{"sequential", "auto", "online", "gpipe"};
  Comparison comparison{.schedules = schedules, .folders = schedules};
  const auto add = [&](Summary run, const char* ran, Status status) -> Summary& {
    run.config.schedules = {schedules[comparison.runs.size()]};
    run.schedule = ran;
    run.status = status;
    return comparison.runs.emplace_back(std::move(run));
  };
  add(run_with({}), "sequential", Status::skipped).reason = "too big";
  add(run_with({row(32, 1, Score{1, 1}, {1, 0.875})}), "1f1b", Status::completed);
  add(run_with({}), "online", Status::stopped).timeline = R"({"traceEvents":[{"tid)";
  render(comparison);
  EXPECT_EQ(count("sequential skipped:</b> too big"), 1);
  EXPECT_EQ(count("auto (1f1b), test: 87.50% after 32 samples"), 1);
  EXPECT_EQ(count(">stopped<"), 1);
  EXPECT_EQ(count(">absent<"), 1);
}

TEST_F(Page, InterleavedChunksAddUpByStage) {
  Summary run = run_with({});
  run.plan = {.balance = {2, 1, 1, 1},
              .chunks = 2,
              .layers = {"a", "b", "c", "d", "e"},
              .seconds = {0.001, 0.002, 0.004, 0.008}};
  render(run);
  EXPECT_EQ(count(">a to b, d</td><td class='number'>5.00 ms<"), 1);
  EXPECT_EQ(count(">c, e</td><td class='number'>10.0 ms<"), 1);
}

TEST_F(Page, APredictionSaysSoAndShowsNoMeasurement) {
  render(BalanceFigures{
      .run = {.plan = {.balance = {1}, .layers = {"a"}}},
      .model = "net",
      .batch_size = 8,
      .step = {0.004},
      .stages = {{.seconds = {0.003}}},
      .cuts = {{.name = "planned", .seconds = {0.004}}, {.name = "other", .fits = false}}});
  EXPECT_EQ(count("PREDICTION"), 1);
  EXPECT_EQ(count("easured"), 0);
  EXPECT_EQ(count(">2,000<"), 1);
  EXPECT_EQ(count("does not fit"), 1);
}

TEST_F(Page, TheTimelinePlacesSpansByTheirTime) {
  Summary run = run_with({});
  run.timeline = R"({"traceEvents":[
    {"tid":2,"name":"backward","ts":3000,"dur":2000,"args":{"batch":0}},
    {"tid":1,"name":"forward","ts":1000,"dur":1000,"args":{"batch":0}}]})";
  render(run);
  EXPECT_EQ(count("class='forward' x='0.00%' width='25.00%'"), 1);
  EXPECT_EQ(count("class='backward' x='50.00%' width='50.00%'"), 1);
}

}  // namespace
}  // namespace millrace::experiments
