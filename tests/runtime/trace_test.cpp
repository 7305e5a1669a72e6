#include <millrace/error.h>

#include <map>
#include <thread>

#include "runtime/engine/engine.h"
#include "runtime/util/json_fields.h"
#include "tests/support/audit.h"
#include "tests/support/checks.h"

namespace millrace::test {
namespace {

/// The events by their track's name and their own, such as "stage 0 (cpu): forward".
std::map<std::string, std::vector<Json>> events_in(const std::string& trace) {
  std::map<int, std::string> tracks;
  std::map<int, double> ends;
  std::map<std::string, std::vector<Json>> events;
  const Json json = Json::parse(trace);
  for (const Json& event : json.at("traceEvents")) {
    if (event["name"] == "thread_name") {
      tracks[event["tid"]] = event["args"]["name"];
    } else if (event["ph"] == "X") {
      events[tracks.at(event["tid"]) + ": " + event["name"].get<std::string>()].push_back(event);
      const double start = event["ts"];
      EXPECT_GE(start + 1e-6,
                std::exchange(ends[event["tid"]], start + event["dur"].get<double>()));
    }
  }
  return events;
}

TEST(Tracing, ShowsEveryActionAndTransferWithItsBatch) {
  Options options = options_for("online");
  options.trace = true;
  Pipeline pipeline(mlp(), {.balance = {2, 3}}, options);
  train(pipeline, vector_batches({4, 4, 4}));
  train(pipeline, vector_batches({4, 4}));

  const auto events = events_in(pipeline.trace());
  ASSERT_EQ(events.size(), 8);
  for (const auto& [name, list] : events) {
    ASSERT_EQ(list.size(), 5) << name;
    for (int batch = 0; batch < 5; ++batch) {
      EXPECT_EQ(list[batch]["args"]["batch"], batch) << name;
    }
  }
  const Json& sent = events.at("stage 0 (cpu): activation")[3];
  const Json& used = events.at("stage 1 (cpu): forward")[3];
  EXPECT_EQ(sent["args"]["bytes"], 4 * kWidth * 8);
  EXPECT_EQ(sent.at("bind_id"), used.at("bind_id"));
  EXPECT_LE(sent["ts"], used["ts"]);
}

TEST(Tracing, ShowsTheLinksOfGpusWithoutMakingAWorkerWait) {
  Options options = options_for("1f1b");
  options.trace = true;
  options.devices = {"cuda"};
  Audit backend({.gpus = 2});
  Engine engine(flatten(mlp()), {.balance = {2, 3}}, options, backend);
  train(engine, vector_batches({8, 8}));
  const auto events = events_in(engine.trace().to_json());
  for (const char* name : {"cpu to cuda:0: copy", "cuda:0 to cuda:1: nccl",
                           "cuda:1 to cuda:0: nccl", "stage 1 (cuda:1): backward"}) {
    EXPECT_EQ(events.at(name).size(), 8) << name;
  }
  EXPECT_EQ(events.at("cuda:1 to cpu: copy").size(), 2);
  EXPECT_EQ(Audit::take_counts().worker_synchronizations, 0);
}

TEST(Tracing, CountsWhatDoesNotFitAndIsOffByDefault) {
  Trace trace(1);
  trace.add_track("only");
  trace.add({});
  trace.add({});
  EXPECT_EQ(Json::parse(trace.to_json())["otherData"]["dropped_events"], 1);
  const Pipeline pipeline(mlp(), {.balance = {5}}, options_for("online"));
  EXPECT_THAT([&] { return pipeline.trace(); }, throws<InvalidArgument>("Options::trace"));
}

TEST(StageTimes, TellWorkFromWaiting) {
  static constexpr std::chrono::duration<double> kNap(0.02);
  const auto nap = [](const Tensor& x) {
    std::this_thread::sleep_for(kNap);
    return x;
  };
  Options options = options_for("1f1b");
  options.microbatches = 1;
  Pipeline pipeline(mlp(1).map(nap), {.balance = {1, 1}}, options);
  train(pipeline, vector_batches({2, 2, 2}));
  const std::vector<StageStats> stages = pipeline.stats().stages;
  // Lower bounds, which no load on the machine can break.
  EXPECT_GE(stages.at(1).busy_seconds, 3 * kNap.count());
  EXPECT_GE(stages.at(0).waiting_seconds, 3 * kNap.count());
  EXPECT_GT(stages.at(0).busy_seconds, 0);
}

TEST(Timeline, CanBeShortened) {
  Trace trace(10);
  trace.add_track("stage");
  for (const char* name : {"first", "second", "third"}) {
    trace.add({.name = name});
  }
  const std::string whole = trace.to_json();
  EXPECT_EQ(shortened_trace(whole, 5), whole);
  // The names of the process and of the track are events too.
  EXPECT_EQ(Json::parse(shortened_trace(whole, 4))["traceEvents"].back()["name"], "second");
}

}  // namespace
}  // namespace millrace::test
