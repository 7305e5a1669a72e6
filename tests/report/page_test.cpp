#include <millrace/error.h>

#include <gmock/gmock.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>

#include "experiments/results/report/report.h"

namespace millrace::experiments {
namespace {

namespace fs = std::filesystem;

constexpr const char* kColumns =
    "step,samples_seen,epoch,seconds,lr,train_loss,train_accuracy,test_loss,test_accuracy\n";

class Page : public testing::Test {
 protected:
  void TearDown() override { fs::remove_all(folder_); }

  void write(const fs::path& name, const std::string& content) const {
    fs::create_directories((folder_ / name).parent_path());
    std::ofstream(folder_ / name, std::ios::binary) << content;
  }

  void write_run(const std::string& rows) const {
    write("summary.json", R"({"status":"completed","model":"net","dataset":"shapes",
      "synthetic":true,"schedule":"online","devices":["cpu","cpu"],"test_loss":0.5})");
    write("metrics.csv", kColumns + rows);
  }

  /// Also checks that no number has gone wrong.
  void render() {
    const std::string page = render_report(folder_);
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

  fs::path folder_ = fs::temp_directory_path() / ("millrace-report-" + std::to_string(::getpid()));
  std::string body_;
};

TEST_F(Page, OneRowGivesFourChartsWithItsFigures) {
  write_run("1,3200,1,1.5,0.1,0.75,0.25,0.5,0.625\n");
  render();
  EXPECT_EQ(count("class='chart'"), 4);
  EXPECT_EQ(count("online, test: 62.50% after 3,200 samples"), 1);
  EXPECT_EQ(count("online, training: 0.7500 after 1.50 s"), 1);
  EXPECT_EQ(count("synthetic data"), 1);
}

TEST_F(Page, NoWholeRowGivesNoCharts) {
  write_run("1,3200,1,1.5,0.1,0.75,0.25,0.5,0.6");
  render();
  EXPECT_EQ(count("class='chart'"), 0);
  EXPECT_EQ(count(">0.5000<"), 1);
}

TEST_F(Page, RegressionHasNoAccuracy) {
  write_run("1,32,1,1,0.1,0.75,,0.5,\n2,64,1,2,0.1,0.5,,0.25,\n");
  render();
  EXPECT_EQ(count("class='chart'"), 2);
  EXPECT_EQ(count("ccuracy"), 0);
}

TEST_F(Page, ALossThatBlowsUpLeavesTheChart) {
  write_run(
      "1,32,1,1,0.1,2,0.1,2,0.1\n2,64,1,2,0.1,1,0.1,3e30,0.1\n3,96,1,3,0.1,,,inf,0.1\n"
      "4,128,1,4,0.1,-nan,nan,1.7e308,0.1\nrubbish\n");
  render();
  EXPECT_EQ(count("off the chart, up to 3e+30"), 2);
  EXPECT_EQ(count(">2.0</text>"), 2);
}

TEST_F(Page, ManyRowsDoNotMakeItLarge) {
  std::string rows;
  for (int row = 1; row <= 20'000; ++row) {
    const std::string step = std::to_string(row);
    rows += "1," + step + ",1," + step + ",1,1,0.5," + std::to_string(row % 7) + ",0.5\n";
  }
  write_run(rows);
  render();
  EXPECT_LT(body_.size(), 100'000);
  EXPECT_EQ(count("after 20,000 samples"), 4);
}

TEST_F(Page, NamesStayText) {
  const std::string name = R"("<x a='b'>\"&{}\u0000)"
                           "\xff\"";
  write("summary.json", R"({"model":)" + name + R"(,"dataset":)" + name + R"(,"status":)" + name +
                            R"(,"reason":)" + name + R"(,"schedule":)" + name + R"(,"devices":[)" +
                            name + R"(],"options":{)" + name + ":" + name + "}}");
  write("plan.json", R"({"balance":[1],"layers":[)" + name + "]}");
  write("metrics.csv", std::string(kColumns) + "1,1,1,1,1,1,1,1,1\n");
  write("timeline.json", R"({"traceEvents":[{"tid":1,"name":"thread_name","args":{"name":)" + name +
                             R"(}},{"tid":1,"ts":0,"dur":5,"name":)" + name + "}]}");
  render();
  const std::string as_text = "&#60;x a=&#39;b&#39;&#62;&#34;&#38;{}\uFFFD\uFFFD";
  EXPECT_EQ(count("<h1>" + as_text), 1);
  EXPECT_EQ(count("title='layer " + as_text), 1);
  EXPECT_EQ(count("<title>" + as_text + ": 5.00 µs"), 1);
  EXPECT_EQ(count("x a="), count(as_text));
}

TEST_F(Page, AComparisonListsEveryRunHoweverItEnded) {
  write("summary.json", R"({"schedules":["sequential","auto","online","gpipe"],"runs":[
    {"status":"skipped","schedule":"sequential","reason":"too big"},
    {"status":"completed","schedule":"1f1b","test_accuracy":0.875},
    {"status":"stopped","schedule":"online","model":"net"}]})");
  write("auto/metrics.csv", std::string(kColumns) + "1,32,1,1,1,1,1,1,0.875\n");
  write("online/timeline.json", R"({"traceEvents":[{"tid)");
  write("online/plan.json", "[]");
  render();
  EXPECT_EQ(count("sequential skipped:</b> too big"), 1);
  EXPECT_EQ(count("auto (1f1b), test: 87.50% after 32 samples"), 1);
  EXPECT_EQ(count(">stopped<"), 1);
  EXPECT_EQ(count(">absent<"), 1);
}

TEST_F(Page, InterleavedChunksAddUpByStage) {
  write_run("");
  write("plan.json", R"({"balance":[2,1,1,1],"layers":["a","b","c","d","e"],
    "seconds":[0.001,0.002,0.004,0.008]})");
  render();
  EXPECT_EQ(count(">a to b, d</td><td class='number'>5.00 ms<"), 1);
  EXPECT_EQ(count(">c, e</td><td class='number'>10.0 ms<"), 1);
}

TEST_F(Page, APredictionSaysSoAndShowsNoMeasurement) {
  write("summary.json", R"({"prediction":true,"model":"net","batch_size":8,"predicted_step_ms":4,
    "measured_step_ms":null,"per_stage":[{"predicted_step_ms":3,"measured_step_ms":null}],
    "strategies":[{"name":"planned","predicted_step_ms":4},{"name":"other","fits":false}]})");
  render();
  EXPECT_EQ(count("PREDICTION"), 1);
  EXPECT_EQ(count("easured"), 0);
  EXPECT_EQ(count(">2,000<"), 1);
  EXPECT_EQ(count("does not fit"), 1);
}

TEST_F(Page, TheTimelinePlacesSpansByTheirTime) {
  write_run("");
  write("timeline.json", R"({"traceEvents":[
    {"tid":2,"name":"backward","ts":3000,"dur":2000,"args":{"batch":0}},
    {"tid":1,"name":"forward","ts":1000,"dur":1000,"args":{"batch":0}}]})");
  render();
  EXPECT_EQ(count("class='forward' x='0.00%' width='25.00%'"), 1);
  EXPECT_EQ(count("class='backward' x='50.00%' width='50.00%'"), 1);
}

TEST_F(Page, ASummaryIsRequired) {
  EXPECT_THROW(render_report(folder_), InvalidArgument);
  write("summary.json", "{");
  EXPECT_THROW(render_report(folder_), InvalidArgument);
}

}  // namespace
}  // namespace millrace::experiments
