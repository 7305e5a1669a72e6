#include "partition/measure/profiler.h"

#include <millrace/error.h>

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/ones.h>

#include <algorithm>
#include <chrono>
#include <map>

#include "partition/measure/footprint.h"
#include "runtime/engine/microbatch.h"
#include "runtime/model/run.h"
#include "runtime/stage/graph_executor.h"
#include "runtime/stage/updater.h"

namespace millrace {
namespace {

constexpr int kFewestRuns = 3;
constexpr int kMostRuns = 20;
constexpr std::chrono::seconds kTimeForMoreRuns{1};

constexpr std::array kTimes{&LayerCost::forward,        &LayerCost::backward,
                            &LayerCost::backward_input, &LayerCost::backward_weights,
                            &LayerCost::update,         &LayerCost::copy};

PassTimer timer_for(const DryRun& dry_run) {
  return {dry_run.stream,
          dry_run.options.cuda_graphs && graph_obstacle_in(dry_run.options) == nullptr};
}

/// Otherwise the cut decides which layers run compiled, and all are timed eagerly.
bool is_static(const DryRun& dry_run) {
  return std::ranges::all_of(dry_run.layers, &Layer::is_static);
}

/// What each measurement of one layer includes, but a stage pays at most once for all of its own.
struct Overheads {
  double waiting = kLongest;
  double forward = kLongest;
  double backward = kLongest;

  static constexpr double kLongest = 1;
};

Overheads measure_overheads(const DryRun& dry_run) {
  // Two, so that the first does not end in the loss.
  const std::vector<Layer> identities(
      2, {.name = "identity", .forward = std::identity(), .is_static = is_static(dry_run)});
  std::vector<Compilations> compilations(identities.size());
  const Packed input{{.places = {0}, .requires_grad = {true}}, {at::ones({1}, dry_run.memory)}};
  LayerRun nothing({identities, dry_run.sample, dry_run.options, dry_run.stream, dry_run.memory,
                    false, &compilations},
                   0, input, {});
  Overheads least;
  PassTimer timer = timer_for(dry_run);
  for (int run = 0; run < kMostRuns; ++run) {
    timer.restart();
    least.waiting = std::min(least.waiting, timer.seconds_for([] {}));
    least.forward = std::min(least.forward, timer.seconds_for([&] { nothing.forward(); }));
    const auto backward = [&] { nothing.backward(input.tensors); };
    least.backward =
        dry_run.options.loss ? std::min(least.backward, timer.seconds_for(backward)) : 0;
  }
  return least;
}

void time_update(const DryRun& dry_run, PassTimer& timer, const LayerRun& layer, Tensors gradients,
                 LayerCost& cost) {
  Tensors weights;
  for (const auto& [name, parameter] : layer.trainable()) {
    weights.push_back(parameter.variable_data().clone());
  }
  Updater updater({.optimizer = for_timing(dry_run.options.optimizer),
                   .own_kernels = dry_run.options.own_kernels},
                  layer.trainable(), dry_run.stream.device().is_cpu());
  const auto update = [&] { updater.step(weights, gradients, 0); };
  update();  // The first one also makes the optimizer's state.
  cost.update = timer.seconds_for(update);
  const Tensors copies = cloned(weights);
  cost.copy = timer.seconds_for([&] { at::_foreach_copy_(copies, weights); });
}

std::vector<LayerCost> time_layers(const DryRun& dry_run, PassTimer& timer, bool split_backward) {
  std::vector<LayerCost> costs;
  timer.restart();
  dry_run.walk([&](LayerRun& layer) {
    LayerCost& cost = costs.emplace_back();
    if (const Compilation* const compilation = layer.compilation()) {
      cost.compiled = true;
      cost.deferred_bytes = compilation->executable->deferred_bytes;
    }
    cost.forward = timer.seconds_for([&] { layer.forward(); });
    if (!dry_run.options.loss) {
      return;
    }
    const Tensors seeds = layer.seeds();
    Tensors gradients;
    cost.backward = timer.seconds_for([&] { gradients = layer.backward(seeds); });
    const bool has_weights = !layer.trainable().empty();
    if (!has_weights) {
      cost.backward_input = cost.backward;
      return;
    }
    cost.backward_input = cost.backward_weights = cost.backward / 2;
    if (split_backward) {
      layer.forward();
      Activations& activations = layer.activations();
      cost.backward_input = timer.seconds_for([&] { activations.backward_input(seeds); });
      cost.backward_weights = timer.seconds_for([&] {
        activations.backward_weights([](auto /*parameters*/, const Tensors& /*gradients*/) {});
      });
    }
    time_update(dry_run, timer, layer, std::move(gradients), cost);
  });
  return costs;
}

std::vector<LayerCost> least_times(DryRun dry_run, const Overheads& overheads, bool split_backward,
                                   int fewest_runs) {
  using Clock = std::chrono::steady_clock;
  std::vector<Compilations> compilations(dry_run.layers.size());
  dry_run.compilations = is_static(dry_run) ? &compilations : nullptr;
  PassTimer timer = timer_for(dry_run);
  const Clock::time_point start = Clock::now();
  std::vector<LayerCost> least = time_layers(dry_run, timer, split_backward);
  // On a GPU, the first run may mostly be cuDNN's autotuning.
  const Clock::time_point deadline =
      (dry_run.stream.device().is_cpu() ? start : Clock::now()) + kTimeForMoreRuns;
  for (int run = 1; run < fewest_runs || (run < kMostRuns && Clock::now() < deadline); ++run) {
    const std::vector<LayerCost> costs = time_layers(dry_run, timer, split_backward);
    for (std::size_t i = 0; i < least.size(); ++i) {
      for (double LayerCost::* time : kTimes) {
        least[i].*time = std::min(least[i].*time, costs[i].*time);
      }
    }
  }
  for (LayerCost& cost : least) {
    cost.forward = std::max(cost.forward - overheads.forward, 0.0);
    for (double* time : {&cost.update, &cost.copy}) {
      *time = std::max(*time - overheads.waiting, 0.0);
    }
    for (double* time : {&cost.backward, &cost.backward_input, &cost.backward_weights}) {
      *time = std::max(*time - overheads.backward, 0.0);
    }
  }
  return least;
}

double seconds_of_passes(const std::vector<LayerCost>& costs) {
  double seconds = 0;
  for (const LayerCost& cost : costs) {
    seconds += cost.forward + cost.backward;
  }
  return seconds;
}

/// Fits a line through the time of the whole sample, and that of half of it.
double measure_fixed_share(const DryRun& dry_run, const Overheads& overheads, double whole) {
  const auto rows = [](const Batch& batch) {
    return static_cast<double>(batch.input.tensors().front().size(0));
  };
  try {
    const Batch half = split_batch(dry_run.sample, 2).front();
    const double part = rows(half) / rows(dry_run.sample);
    if (part == 1 || whole <= 0) {
      return 0;
    }
    const DryRun smaller{dry_run.layers, half,           dry_run.options,
                         dry_run.stream, dry_run.memory, dry_run.channels_last};
    const double seconds = seconds_of_passes(least_times(smaller, overheads, false, 2));
    return std::clamp((seconds / whole - part) / (1 - part), 0.0, 1.0);
  } catch (const LayerFailure&) {
    return 0;  // The model does not take so few rows, and nobody will ask it to.
  } catch (const Error&) {
    return 0;
  }
}

}  // namespace

Profile outline_profile(std::span<const Layer> layers, const Options& options) {
  Profile profile{.trains = static_cast<bool>(options.loss)};
  std::map<const void*, int> first_layer;
  for (int index = 0; index < std::ssize(layers); ++index) {
    LayerSizes& sizes = profile.layers.emplace_back(LayerSizes{.name = layers[index].name});
    for (const bool is_buffer : {false, true}) {
      for (const auto& [name, tensor] :
           is_buffer ? layers[index].buffers : layers[index].parameters) {
        const std::int64_t bytes = tensor.numel() * tensor.element_size();
        const bool learns = profile.trains && !is_buffer && tensor.requires_grad();
        const auto [first, is_new] = first_layer.try_emplace(tensor.unsafeGetTensorImpl(), index);
        sizes.parameters += is_buffer ? 0 : tensor.numel();
        sizes.parameter_bytes += bytes;
        sizes.gradient_bytes += learns ? bytes : 0;
        sizes.optimizer_bytes +=
            learns && is_new ? std::ssize(moments_of(options.optimizer)) * bytes : 0;
        if (first->second != index && (is_buffer || learns)) {
          (is_buffer ? profile.shared_buffers : profile.tied_weights)
              .push_back({first->second, index, bytes});
        }
      }
    }
  }
  return profile;
}

DeviceProfile profile_device(const DryRun& dry_run, std::span<LayerSizes> sizes, Extras extras) {
  const Overheads overheads = measure_overheads(dry_run);
  DeviceProfile device{
      .overhead = std::max(overheads.backward - overheads.waiting, 0.0),
      .layers = least_times(dry_run, overheads, extras.split_backward, kFewestRuns)};
  // Only now, so that a library's workspace, made on first use, is not put down to a layer.
  measure_footprints(dry_run, sizes, device.layers);
  if (extras.fixed_share) {
    device.fixed_share = measure_fixed_share(dry_run, overheads, seconds_of_passes(device.layers));
  }
  return device;
}

double PassTimer::seconds_for(c10::function_ref<void()> pass) {
  using Clock = std::chrono::steady_clock;
  const std::size_t index = next_++;
  if (index < host_seconds_.size()) {
    constexpr double kMargin = 50e-6;
    // The first series may have spent seconds on choosing kernels.
    constexpr double kLongestDelay = 5e-3;
    stream_.delay(std::min(2 * host_seconds_[index] + kMargin, kLongestDelay));
  }
  const EventPtr start = stream_.record_timed();
  const Clock::time_point issued_from = Clock::now();
  pass();
  const double host = std::chrono::duration<double>(Clock::now() - issued_from).count();
  const EventPtr end = stream_.record_timed();
  if (!end) {
    return host;
  }
  host_seconds_.resize(std::max(host_seconds_.size(), next_), host);
  host_seconds_[index] = std::min(host_seconds_[index], host);
  end->wait();
  const double device = end->seconds_since(*start);
  return graphed_ ? device : std::max(device, host);
}

}  // namespace millrace
