// How much of the time the stages work. The layers only sleep, so a few cores stand for many
// devices. Under torchrun or mpirun the stages are processes.

#include <millrace/planner.h>
#include <millrace/system.h>

#include <ATen/ops/ones.h>
#include <fmt/format.h>

#include <chrono>
#include <random>
#include <thread>

#include "bench/suites.h"
#include "runtime/schedule/schedule.h"
#include "runtime/schedule/simulator.h"

namespace millrace::bench {
namespace {

constexpr int kSleepingStages = 8;
constexpr double kForwardSeconds = 0.005;
constexpr double kBackwardSeconds = 0.010;
// In micro-batches.
constexpr int kUntimed = 64;
constexpr int kTimed = 320;

double jittered(double seconds, std::mt19937& random) {
  return seconds * std::uniform_real_distribution(0.8, 1.2)(random);
}

Layer sleeping_layer(int number) {
  const at::Tensor weight = at::ones({1}).requires_grad_();
  const auto sleep = [random = std::make_shared<std::mt19937>(number)](double seconds) {
    std::this_thread::sleep_for(std::chrono::duration<double>(jittered(seconds, *random)));
  };
  const auto forward = [=](const Value& input) {
    sleep(kForwardSeconds);
    const at::Tensor output = input.tensor().mul(weight);
    output.register_hook([=](const at::Tensor& /*gradient*/) { sleep(kBackwardSeconds); });
    return Value(output);
  };
  return {.name = fmt::to_string(number),
          .forward = forward,
          .parameters = {{fmt::format("{}.weight", number), weight}}};
}

/// The time of `kTimed` micro-batches on rank 0; 0 on the others.
double measured_seconds(const Schedule& schedule, int microbatches) {
  std::vector<Layer> layers;
  while (std::ssize(layers) < kSleepingStages) {
    layers.push_back(sleeping_layer(static_cast<int>(layers.size())));
  }
  const Plan plan{.balance = std::vector(kSleepingStages, 1)};
  const Options options{.loss = [](const at::Tensor& output) { return output.mean(); },
                        .schedule = std::string(schedule.name),
                        .devices = {"cpu"},
                        .microbatches = microbatches};
  Pipeline pipeline(Model(layers), plan, options);
  if (rank() > 0) {
    pipeline.follow();
    return 0;
  }
  const std::vector<Batch> batches{{at::ones({microbatches, 1})}};
  const double seconds = kTimed * (kForwardSeconds + kBackwardSeconds);
  return time_steps(pipeline, batches, seconds).step_seconds * kTimed / microbatches;
}

/// With free transfers and exact sleeps.
double simulated_seconds(const Schedule& schedule, int microbatches) {
  const Topology topology{.stages = kSleepingStages};
  const Round round =
      rounds_of(schedule, topology, (kUntimed + kTimed) / microbatches, microbatches);
  std::mt19937 random(0);
  const auto duration = [&](const Action& action) {
    const double mean = action.op == Op::forward ? kForwardSeconds : kBackwardSeconds;
    return action.op == Op::update ? 0 : jittered(mean, random);
  };
  const Timeline timeline =
      simulate(topology, round, {.action = duration, .leaves_at_exchange = true});
  std::vector<double> updates;
  for (std::size_t i = 0; i < round.back().size(); ++i) {
    if (round.back()[i].op == Op::update) {
      updates.push_back(timeline.spans.back()[i].end);
    }
  }
  return updates.back() - updates.at(kUntimed / microbatches - 1);
}

void time_sleeping_stages(benchmark::State& state, const Schedule* schedule, int microbatches) {
  constexpr double kWork = kTimed * (kForwardSeconds + kBackwardSeconds);
  for ([[maybe_unused]] auto turn : state) {
    if (const double seconds = measured_seconds(*schedule, microbatches); seconds > 0) {
      state.counters = {{"busy", kWork / seconds},
                        {"predicted", kWork / simulated_seconds(*schedule, microbatches)},
                        {"processes", rank_count()}};
    }
  }
}

}  // namespace

void register_busy_stages() {
  for (const auto& [schedule, microbatches] :
       {std::pair{&kOnline, 16}, {&kOnline, 1}, {&kOneFOneB, 32}, {&kPartime, 1}}) {
    add_study(fmt::format("cpu/busy/{}/microbatches:{}", schedule->name, microbatches), 1,
              time_sleeping_stages, schedule, microbatches);
  }
}

}  // namespace millrace::bench
