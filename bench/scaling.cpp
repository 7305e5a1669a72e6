// Predictions for clusters. Only the layers' sizes and their shares of the time are measured.

#include <millrace/planner.h>

#include <fmt/format.h>

#include <algorithm>

#include "bench/suites.h"
#include "experiments/programs/timing/workload.h"

namespace millrace::bench {
namespace {

// What is assumed of a GPU and its links.
constexpr double kSamplesPerSecond = 500;
constexpr double kMemoryBandwidth = 2e12;
constexpr std::int64_t kMemoryBytes = 80'000'000'000;
constexpr double kLinkLatency = 10e-6;

constexpr int kRowsEachPass = 32;
constexpr int kPassesEachGpu = 8;

Profile profile_on_the_assumed_gpu() {
  const experiments::Workload workload(
      {.model = "resnet152", .batch_size = 2, .devices = {"cpu"}, .resolution = 224});
  Options options = workload.options(1);
  options.threads = 1;
  Profile profile = profile_and_plan(workload.net(), workload.sample(), options).profile;

  DeviceProfile& device = profile.devices.front();
  double measured = 0;
  for (const LayerCost& cost : device.layers) {
    measured += cost.forward + cost.backward;
  }
  for (int layer = 0; layer < profile.layer_count(); ++layer) {
    LayerCost& cost = device.layers[layer];
    for (double* seconds :
         {&cost.forward, &cost.backward, &cost.backward_input, &cost.backward_weights}) {
      *seconds *= profile.rows / kSamplesPerSecond / measured;
    }
    const double sweep =
        static_cast<double>(profile.layers[layer].gradient_bytes) / kMemoryBandwidth;
    // Adam reads four tensors and writes three.
    cost.update = 7 * sweep;
    cost.copy = 2 * sweep;
  }
  device.overhead = device.fixed_share = 0;
  device.memory_bytes = kMemoryBytes;
  return profile;
}

/// An efficiency is the predicted rate over that of as many lone GPUs.
void predict_scaling(benchmark::State& state, int gpus, int gigabits) {
  static const Profile kProfile = profile_on_the_assumed_gpu();
  const double bandwidth = gigabits * 1e9 / 8;
  const auto predict = [&](const std::string& name, Options options) {
    options.loss = cross_entropy;
    const int batch_size = kRowsEachPass * std::max(options.microbatches, 1);
    const Plan plan = plan_from_profile(kProfile, options,
                                        {.link_latency = kLinkLatency,
                                         .link_bandwidth = bandwidth,
                                         .batch_size = batch_size,
                                         .device_count = gpus})
                          .plan;
    state.counters[name] = batch_size / plan.step_seconds / (gpus * kSamplesPerSecond);
    return plan;
  };
  for ([[maybe_unused]] auto turn : state) {
    Options exact{.schedule = "1f1b"};
    exact.microbatches = kPassesEachGpu * gpus;
    for (const int stages : {1, 4, 8}) {
      exact.replicas = gpus / stages;
      predict(fmt::format("1f1b_{}_stages", stages), exact);
    }
    for (const char* schedule : {"zbv", "v-half"}) {
      Options v_shaped = exact;
      v_shaped.schedule = schedule;
      predict(fmt::format("{}_8_stages", schedule), v_shaped);
    }
    exact.replicas = 0;
    exact.auto_replicas = true;
    const Plan chosen = predict("auto", exact);
    state.SetLabel(fmt::format("PREDICTION; auto: {} x {}", chosen.stages(), chosen.replicas));
    predict("online", {.schedule = "online"});
  }
}

}  // namespace

void register_scaling() {
  for (const int gigabits : {200, 10}) {
    for (int gpus = 8; gpus <= 256; gpus *= 2) {
      add_study(fmt::format("cpu/scaling/gbit:{}/gpus:{}", gigabits, gpus), 1, predict_scaling,
                gpus, gigabits);
    }
  }
}

}  // namespace millrace::bench
