#include <millrace/pipeline.h>
#include <millrace/system.h>

#include <ATen/ops/zeros.h>
#include <fmt/format.h>

#include <random>

#include "bench/suites.h"
#include "partition/measure/links.h"
#include "partition/solve/search.h"

namespace millrace::bench {
namespace {

/// Random layers on two kinds of device, with links and memory that both matter.
Profile random_profile(int layers) {
  std::mt19937 random(0);
  const auto up_to = [&](double most) { return std::uniform_real_distribution(0.0, most)(random); };
  const auto bytes = [&] { return static_cast<std::int64_t>(up_to(1e7)); };
  Profile profile{.batch_size = 32, .rows = 32, .devices = {{}, {}}};
  for (int layer = 0; layer < layers; ++layer) {
    const std::int64_t weights = bytes();
    const std::int64_t cut = bytes();
    profile.layers.push_back({"", weights / 4, weights, weights, 2 * weights, cut, cut});
    for (DeviceProfile& device : profile.devices) {
      device.layers.push_back(
          {.forward = up_to(1e-3), .backward = up_to(2e-3), .activation_bytes = bytes()});
    }
  }
  return profile;
}

/// All that the planner does with a profile: the solver, and the simulator's ranking.
void solve(benchmark::State& state, const Schedule* schedule) {
  const Profile profile = random_profile(static_cast<int>(state.range(0)));
  Candidate candidate{.schedule = schedule,
                      .topology = {.stages = static_cast<int>(state.range(1))},
                      .batch_size = profile.batch_size,
                      .microbatches = schedule->exact ? 32 : 1};
  for (int stage = 0; stage < candidate.topology.stages; ++stage) {
    candidate.devices.push_back(
        {.kind = stage % 2, .device = stage, .memory_limit = 2e10, .link = {.bandwidth = 1e9}});
  }
  for ([[maybe_unused]] auto turn : state) {
    if (best_cuts(profile, candidate).empty()) {
      state.SkipWithError("nothing fits");
      break;
    }
  }
}

/// Stages whose layers and loss compute nothing, so that all time is the executor's.
/// `us_per_action` is a stage's time for each pass and update, with its hand-overs and waits.
/// Unless a core is left for the thread that pushes, that includes waiting for it.
void run_empty_actions(benchmark::State& state, const std::string& schedule) {
  const auto stages = static_cast<int>(state.range(0));
  const auto microbatches = static_cast<int>(state.range(1));
  const Model model(std::vector<Layer>(2, {"identity", std::identity()}));
  at::Tensor zero = at::zeros({});
  const Options options{.loss = [&](const at::Tensor& /*output*/) { return zero; },
                        .schedule = schedule,
                        .devices = {"cpu"},
                        .microbatches = microbatches,
                        .threads = stages,
                        .keep_results = false};
  Pipeline pipeline(model, {.balance = std::vector(stages, 2 / stages)}, options);
  const at::Tensor input = at::zeros({microbatches, 1});
  for ([[maybe_unused]] auto turn : state) {
    pipeline.push(input);
  }
  pipeline.drain();
  const Stats stats = pipeline.stats();
  const auto actions = static_cast<double>(stats.steps * (2 * microbatches + 1));
  const StageStats last = stats.stages.back();
  state.counters = {{"us_per_action", 1e6 * (last.busy_seconds + last.waiting_seconds) / actions},
                    {"of_which_busy", 1e6 * last.busy_seconds / actions}};
}

void time_link(benchmark::State& state, at::Device from, at::Device to, Link link) {
  for ([[maybe_unused]] auto turn : state) {
    const LinkProfile measured = measure_link(system_backend(), from, to, link);
    state.counters = {{"latency_us", 1e6 * measured.latency},
                      {"GB_per_s", measured.bandwidth / 1e9}};
  }
}

}  // namespace

void register_machinery() {
  for (const Schedule* schedule : {&kOnline, &kOneFOneB}) {
    benchmark::RegisterBenchmark(fmt::format("cpu/solver/{}", schedule->name).c_str(), solve,
                                 schedule)
        ->ArgNames({"layers", "devices"})
        ->Args({100, 8})
        ->Args({1000, 64})
        ->Unit(benchmark::kMillisecond);
  }
  for (const auto& [schedule, microbatches] : {std::pair{"online", 1}, {"1f1b", 32}}) {
    benchmark::RegisterBenchmark(fmt::format("cpu/executor/{}", schedule).c_str(),
                                 run_empty_actions, schedule)
        ->ArgNames({"stages", "microbatches"})
        ->Args({1, microbatches})
        ->Args({2, microbatches})
        ->UseRealTime()
        ->Unit(benchmark::kMicrosecond);
  }

  add_study("cpu/link/handover", 1, time_link, at::kCPU, at::kCPU, Link::automatic);
  if (const int gpus = system_info().gpus; gpus > 0) {
    const at::Device first(at::kCUDA, 0);
    const at::Device other(at::kCUDA, static_cast<at::DeviceIndex>(std::min(gpus - 1, 1)));
    add_study("gpu/link/event", 1, time_link, first, first, Link::automatic);
    add_study("gpu/link/nccl", 1, time_link, first, other, Link::nccl);
    add_study("gpu/link/copy", 1, time_link, first, other, Link::copy);
    add_study("gpu/link/from_host", 1, time_link, at::kCPU, first, Link::automatic);
  }
}

}  // namespace millrace::bench
