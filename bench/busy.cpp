// How much of the time the stages work. The layers only sleep, so a few cores stand for many
// devices. Under torchrun or mpirun the stages are processes.

#include <millrace/planner.h>
#include <millrace/system.h>

#include <ATen/ops/ones.h>
#include <fmt/format.h>

#include <algorithm>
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

/// Counts the micro-batches whose activations a stage's layers hold.
struct Held {
  int now = 0;
  int most = 0;
};

/// It takes `share` of a stage's time. Half of its backward pass is for the weight's gradient.
Layer sleeping_layer(int number, double share, Held& held) {
  const at::Tensor weight = at::ones({1}).requires_grad_();
  const auto sleep = [share](double seconds) {
    std::this_thread::sleep_for(std::chrono::duration<double>(share * seconds));
  };
  const auto forward = [=, &held,
                        random = std::make_shared<std::mt19937>(number)](const Value& input) {
    sleep(jittered(kForwardSeconds, *random));
    const double half = jittered(kBackwardSeconds, *random) / 2;
    held.most = std::max(held.most, ++held.now);
    const std::shared_ptr<Held> until_freed(&held, [](Held* counted) { --counted->now; });
    const at::Tensor own_input = input.tensor().clone();
    const at::Tensor own_weight = weight.clone();
    const bool is_first = !own_input.requires_grad();
    if (!is_first) {
      own_input.register_hook([=](const at::Tensor& /*gradient*/) { sleep(half); });
    }
    own_weight.register_hook([sleep, until_freed, time = is_first ? 2 * half : half](
                                 const at::Tensor& /*gradient*/) { sleep(time); });
    return Value(own_input.mul(own_weight));
  };
  return {.name = fmt::to_string(number),
          .forward = forward,
          .parameters = {{fmt::format("{}.weight", number), weight}}};
}

Topology topology_for(const Schedule& schedule) {
  return {.stages = kSleepingStages,
          .chunks_per_stage = schedule.v_shaped ? 2 : 1,
          .v_shaped = schedule.v_shaped};
}

/// The time of `kTimed` micro-batches on rank 0; 0 on the others.
double measured_seconds(const Schedule& schedule, int microbatches, std::vector<Held>& by_stage) {
  const Topology topology = topology_for(schedule);
  std::vector<Layer> layers;
  layers.reserve(topology.chunks());
  for (int chunk = 0; chunk < topology.chunks(); ++chunk) {
    layers.push_back(
        sleeping_layer(chunk, 1.0 / topology.chunks_per_stage, by_stage[topology.stage_of(chunk)]));
  }
  const Plan plan{.balance = std::vector(topology.chunks(), 1),
                  .chunks = topology.chunks_per_stage};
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
  const Topology topology = topology_for(schedule);
  const Round round =
      rounds_of(schedule, topology, (kUntimed + kTimed) / microbatches, microbatches);
  std::mt19937 random(0);
  const auto duration = [&](const Action& action) {
    const double backward = kBackwardSeconds / (schedule.splits_backward ? 2 : 1);
    const double mean = action.op == Op::forward ? kForwardSeconds : backward;
    return action.op == Op::update ? 0 : jittered(mean / topology.chunks_per_stage, random);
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
    std::vector<Held> by_stage(kSleepingStages);
    if (const double seconds = measured_seconds(*schedule, microbatches, by_stage); seconds > 0) {
      const double held = std::ranges::max(by_stage, {}, &Held::most).most;
      state.counters = {{"busy", kWork / seconds},
                        {"activations", held / topology_for(*schedule).chunks_per_stage},
                        {"predicted", kWork / simulated_seconds(*schedule, microbatches)},
                        {"processes", rank_count()}};
    }
  }
}

}  // namespace

void register_busy_stages() {
  for (const auto& [schedule, microbatches] : {std::pair{&kOnline, 16},
                                               {&kOnline, 1},
                                               {&kOneFOneB, 32},
                                               {&kZeroBubble, 32},
                                               {&kZbv, 32},
                                               {&kVHalf, 32},
                                               {&kPartime, 1}}) {
    add_study(fmt::format("cpu/busy/{}/microbatches:{}", schedule->name, microbatches), 1,
              time_sleeping_stages, schedule, microbatches);
  }
}

}  // namespace millrace::bench
