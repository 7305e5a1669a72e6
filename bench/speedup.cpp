// Each benchmark times a candidate and its baseline in turns, and reports the median of their
// ratios. On a shared machine that holds still when the rates themselves do not.

#include <millrace/balance.h>
#include <millrace/system.h>

#include <fmt/format.h>

#include <algorithm>
#include <functional>

#include "bench/plain_loop.h"
#include "bench/suites.h"
#include "experiments/programs/timing/workload.h"
#include "runtime/util/numbers.h"

namespace millrace::bench {
namespace {

using experiments::Config;
using experiments::Workload;

constexpr double kSecondsATurn = 0.6;

/// A planned pipeline with a model of its own.
class Runner {
 public:
  explicit Runner(const Config& config)
      : workload_(config),
        pipeline_(workload_.net(),
                  balance(workload_.net(), workload_.sample(), workload_.options()),
                  workload_.options()) {}

  double rate(double seconds) {
    return workload_.samples_per_second(workload_.time(pipeline_, seconds));
  }
  [[nodiscard]] const Plan& plan() const { return pipeline_.plan(); }

 private:
  Workload workload_;
  Pipeline pipeline_;
};

template <class Baseline>
void take_turns(benchmark::State& state, Baseline& baseline, Runner& candidate) {
  std::vector<double> baseline_rates;
  std::vector<double> rates;
  std::vector<double> ratios;
  for ([[maybe_unused]] auto turn : state) {
    baseline_rates.push_back(baseline.rate(kSecondsATurn));
    rates.push_back(candidate.rate(kSecondsATurn));
    ratios.push_back(rates.back() / baseline_rates.back());
  }
  state.counters = {{"baseline/s", median(baseline_rates)},
                    {"samples/s", median(rates)},
                    {"ratio", median(ratios)},
                    {"ratio_min", std::ranges::min(ratios)},
                    {"ratio_max", std::ranges::max(ratios)}};
}

void against_pipeline(benchmark::State& state, const Config& baseline, const Config& candidate) {
  Runner first(baseline);
  Runner second(candidate);
  take_turns(state, first, second);
}

void against_plain_loop(benchmark::State& state, const Config& config) {
  Runner candidate(config);
  const Workload workload(config);
  PlainLoop baseline(workload, candidate.plan().channels_last);
  take_turns(state, baseline, candidate);
}

Config with(Config config, const std::function<void(Config&)>& change) {
  change(config);
  return config;
}

void add_cpu_comparisons(const std::string& model, int batch_size) {
  const auto name = [&](const char* group) {
    return fmt::format("cpu/{}/{}/batch:{}", group, model, batch_size);
  };
  const Config one_core{
      .model = model, .batch_size = batch_size, .stages = 1, .devices = {"cpu"}, .threads = 1};
  const auto in_two_stages = [](Config& c) { c.stages = c.threads = 2; };
  const Config inferring = with(one_core, [](Config& c) { c.mode = "infer"; });
  const Config stock = with(one_core, [](Config& c) { c.own_kernels = false; });

  add_study(name("two_stages_vs_one_core"), 7, against_pipeline, one_core,
            with(one_core, in_two_stages));
  add_study(name("two_stages_vs_one_core_inference"), 7, against_pipeline, inferring,
            with(inferring, in_two_stages));
  add_study(name("one_stage_vs_plain_loop"), 5, against_plain_loop, one_core);
  add_study(name("libtorch_kernels_vs_plain_loop"), 5, against_plain_loop, stock);
  add_study(name("channels_last_vs_contiguous"), 3, against_pipeline,
            with(one_core, [](Config& c) { c.layout = Layout::contiguous; }),
            with(one_core, [](Config& c) { c.layout = Layout::channels_last; }));
}

void add_gpu_comparisons(int gpus) {
  const Config one_frame{
      .model = "resnet50", .batch_size = 1, .stages = 1, .devices = {"cuda:0"}, .resolution = 224};
  const Config graphed = with(one_frame, [](Config& c) { c.cuda_graphs = true; });
  add_study("gpu/graphs_vs_none", 3, against_pipeline, one_frame, graphed);
  for (const auto& [link, value] : {std::pair<std::string, Link>{"auto", Link::automatic},
                                    {"copy", Link::copy},
                                    {"nccl", Link::nccl}}) {
    const Link kind = value;
    add_study("gpu/four_stages_on_one_gpu/target:1.5/link:" + link, 3, against_pipeline, graphed,
              with(graphed, [&](Config& c) {
                c.stages = 4;
                c.link = kind;
              }));
    if (gpus > 1 && link != "auto") {
      const Config batched = with(graphed, [](Config& c) { c.batch_size = 32; });
      add_study(fmt::format("gpu/a_stage_per_gpu/target:{:.1f}/link:{}", 0.9 * gpus, link), 3,
                against_pipeline, batched, with(batched, [&](Config& c) {
                  c.stages = gpus;
                  c.devices = {"cuda"};
                  c.link = kind;
                }));
    }
  }
}

}  // namespace

void register_speedups() {
  for (const auto& [model, batch_size] : {std::pair{"resnet20", 1},
                                          {"resnet20", 128},
                                          {"lenet", 16},
                                          {"resnet18", 32},
                                          {"resnet50", 32}}) {
    add_cpu_comparisons(model, batch_size);
  }
  if (const int gpus = system_info().gpus; gpus > 0) {
    add_gpu_comparisons(gpus);
  }
}

}  // namespace millrace::bench
