#include "partition/survey.h"

#include <millrace/error.h>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <optional>

#include "partition/council.h"
#include "partition/measure/layout.h"
#include "partition/measure/links.h"
#include "partition/measure/profiler.h"
#include "runtime/device/cpu_quota.h"
#include "runtime/engine/intake.h"
#include "runtime/model/run.h"
#include "runtime/ranks/world.h"

namespace millrace {
namespace {

void with_trial(const Subject& subject, const Variant& variant, at::Device device,
                const Batch& sample, bool channels_last,
                c10::function_ref<void(const Trial&)> work) {
  const auto input = [&] {
    return fmt::format("an input of shape [{}]",
                       fmt::join(sample.input.tensors().front().sizes(), ", "));
  };
  try {
    run_as_a_stage(subject.backend, device, variant.setup.threads_on(device), [&](Stream& stream) {
      work({subject.layers, sample, variant.options, stream, subject.backend.memory_of(device),
            channels_last});
    });
  } catch (const LayerFailure& failure) {
    throw InvalidArgument(fmt::format("the model fails on {}, in layer '{}': {}", input(),
                                      failure.layer, failure.what()));
  } catch (const Error& error) {
    throw InvalidArgument(fmt::format("the model fails on {}: {}", input(), error.what()));
  }
}

/// The trials read the sample and the weights on other streams than the one that made them.
void wait_for_callers_work(const Subject& subject) {
  Tensors tensors = subject.sample.input.tensors();
  std::ranges::copy(subject.sample.target.tensors(), std::back_inserter(tensors));
  for (const Layer& layer : subject.layers) {
    std::ranges::transform(layer.parameters, std::back_inserter(tensors), &NamedTensor::tensor);
    std::ranges::transform(layer.buffers, std::back_inserter(tensors), &NamedTensor::tensor);
  }
  for (const at::Tensor& tensor : tensors) {
    subject.backend.current_stream(subject.backend.device_of(tensor))->synchronize();
  }
}

int rows_in(const Batch& batch) { return static_cast<int>(batch.input.tensors().front().size(0)); }

std::vector<Batch> split_as(const Variant& variant, const Batch& batch) {
  return split(batch, variant.microbatches_for(size_to_split(batch)));
}

/// The workers that have the same GPU or cores as this one, with it.
std::vector<int> sharers_of(int worker, const Setup& setup, const World* world) {
  const auto is_beside = [&](int other) {
    const Member& own = world->roster()[setup.ranks[worker]];
    const Member& theirs = world->roster()[setup.ranks[other]];
    return setup.devices[worker].is_cpu() ? own.shares_cores_with(theirs) : own.host == theirs.host;
  };
  std::vector<int> sharers;
  for (int other = 0; other < setup.workers(); ++other) {
    if (setup.devices[other] == setup.devices[worker] && (world == nullptr || is_beside(other))) {
      sharers.push_back(other);
    }
  }
  return sharers;
}

/// Measures each kind of device and each link when it is first asked for.
class Surveyor {
 public:
  Surveyor(const Subject& subject, const Variant& any, bool channels_last, Extras extras)
      : subject_(subject),
        microbatch_(split_as(any, subject.sample).front()),
        extras_(extras),
        profile_(outline_profile(subject.layers, any.options)) {
    profile_.batch_size = rows_in(subject.sample);
    profile_.rows = rows_in(microbatch_);
    profile_.channels_last = channels_last;
    profile_.input_bytes = Parcel{pack(microbatch_.input).tensors}.bytes();
  }

  std::vector<Seat> seats_of(const Variant& variant) {
    const Setup& setup = variant.setup;
    const World* const world = world_of(variant.options);
    const int stages = setup.stages();
    std::vector<Seat> seats;
    for (int stage = 0; stage < stages; ++stage) {
      // The other processes are taken to have devices like this one's.
      const at::Device device = setup.devices[setup.is_here(stage) ? stage : 0];
      // Without chunks, nothing goes from the last stage to the first.
      const bool is_dead_end = stage + 1 == stages && setup.chunks_per_stage == 1 && stage > 0;
      const std::vector<int> sharers = sharers_of(stage, setup, world);
      const int cores =
          world == nullptr ? usable_cpu_threads() : world->roster()[setup.ranks[stage]].cpu_threads;
      const double lanes = device.is_cpu() ? std::max(cores / setup.threads_on(device), 1) : 1;
      const auto in_first_replica = std::ranges::lower_bound(sharers, stages) - sharers.begin();
      const auto in_all = static_cast<double>(sharers.size());
      const int last_replica = setup.worker_of(setup.replicas - 1, stage);
      seats.push_back(
          {.kind = kind_of(device, variant),
           .device = sharers.front(),
           .lanes = lanes * static_cast<double>(in_first_replica) / in_all,
           .memory_limit = static_cast<double>(info_of(device).memory) / in_all,
           .link = link_between(stage, is_dead_end ? stage - 1 : (stage + 1) % stages, variant),
           .replica_link =
               setup.replicas > 1 ? link_between(stage, last_replica, variant) : LinkProfile(),
           .reduces_in_a_ring = setup.ranks[stage] != setup.ranks[last_replica] ||
                                setup.all_reduces_in_one_process(stage, variant.options.link)});
    }
    return seats;
  }

  [[nodiscard]] const Profile& profile() const { return profile_; }
  [[nodiscard]] bool peer_copies() const { return link_between_gpus_ == Link::copy; }

 private:
  const DeviceInfo& info_of(at::Device device) {
    const auto [known, is_new] = infos_.try_emplace(device.index());
    if (is_new) {
      known->second = subject_.backend.inspect(device);
    }
    return known->second;
  }

  int kind_of(at::Device device, const Variant& variant) {
    const DeviceInfo& info = info_of(device);
    const int threads = variant.setup.threads_on(device);
    const auto known = std::ranges::find_if(profile_.devices, [&](const DeviceProfile& kind) {
      return kind.name == info.name && kind.threads == threads;
    });
    const auto index = static_cast<int>(known - profile_.devices.begin());
    if (known == profile_.devices.end()) {
      with_trial(subject_, variant, device, microbatch_, profile_.channels_last,
                 [&](const Trial& trial) {
                   profile_.devices.push_back(profile_device(trial, profile_.layers, extras_));
                 });
      DeviceProfile& kind = profile_.devices.back();
      kind.name = info.name;
      kind.device = device.str();
      kind.threads = threads;
      kind.memory_bytes = info.memory;
    }
    return index;
  }

  LinkProfile link_between(int worker, int other, const Variant& variant) {
    const Setup& setup = variant.setup;
    if (setup.processes() == 1) {
      return link_between(setup.devices[worker], setup.devices[other], variant.options.link);
    }
    if (setup.ranks[worker] == setup.ranks[other]) {
      return link_between(setup.devices.front(), setup.devices.front(), Link::automatic);
    }
    const auto [known, is_new] = links_to_ranks_.try_emplace(setup.ranks.back());
    if (is_new) {
      known->second =
          profile_.links.emplace_back(measure_link_between_ranks(subject_.backend, setup));
    }
    return known->second;
  }

  LinkProfile link_between(at::Device from, at::Device to, Link link) {
    // A link is taken to be as fast in both directions.
    for (const LinkProfile& known : profile_.links) {
      if (std::minmax(known.from, known.to) == std::minmax(from.str(), to.str())) {
        return known;
      }
    }
    if (link != Link::automatic || from == to || from.is_cpu() || to.is_cpu()) {
      return profile_.links.emplace_back(measure_link(subject_.backend, from, to, link));
    }
    return profile_.links.emplace_back(
        link_between_gpus_ ? measure_link(subject_.backend, from, to, *link_between_gpus_)
                           : choose_link(from, to));
  }

  /// The first pair of GPUs decides for all, by the time for an average cut.
  LinkProfile choose_link(at::Device from, at::Device to) {
    double bytes = 0;
    for (const LayerSizes& layer : profile_.layers) {
      bytes += static_cast<double>(layer.cut_bytes) / profile_.layer_count();
    }
    const LinkProfile nccl = measure_link(subject_.backend, from, to, Link::nccl);
    const LinkProfile copy = measure_link(subject_.backend, from, to, Link::copy);
    link_between_gpus_ =
        copy.seconds_for(bytes) < nccl.seconds_for(bytes) ? Link::copy : Link::nccl;
    return peer_copies() ? copy : nccl;
  }

  const Subject& subject_;
  Batch microbatch_;
  Extras extras_;
  Profile profile_;
  /// By GPU number, with -1 for the CPU.
  std::map<int, DeviceInfo> infos_;
  std::map<int, LinkProfile> links_to_ranks_;
  std::optional<Link> link_between_gpus_;
};

}  // namespace

bool try_model(const Subject& subject, const Variant& variant) {
  // The last micro-batch is the smallest, and so the one that batch norm may refuse.
  const std::vector<Batch> microbatches = split_as(variant, subject.sample);
  const Batch& smallest = microbatches.back();
  wait_for_callers_work(subject);
  const Layout layout = variant.options.layout;
  bool channels_last = layout == Layout::channels_last;
  with_trial(subject, variant, variant.setup.devices.front(), smallest, channels_last,
             [&](const Trial& trial) {
               if (layout == Layout::automatic && suits_channels_last(trial)) {
                 channels_last = true;
               } else {
                 trial.run();
               }
               const Loss& loss = variant.options.loss;
               if (microbatches.size() > 1 && loss && !loss.weight()) {
                 const Trial other{trial.layers, microbatches.front(), trial.options, trial.stream,
                                   trial.memory};
                 require_mean_over_rows(loss, other.scored(), trial.scored());
               }
             });
  return channels_last;
}

Survey survey(const Subject& subject, const std::vector<Variant>& variants, bool channels_last,
              bool thorough) {
  const bool splits = std::ranges::any_of(
      variants, [](const Variant& variant) { return variant.setup.schedule == &kZeroBubble; });
  const BatchSize size = size_to_split(subject.sample);
  const bool sizes_differ = std::ranges::any_of(variants, [&](const Variant& variant) {
    return variant.microbatches_for(size) != variants.front().microbatches_for(size);
  });
  Surveyor surveyor(
      subject, variants.front(), channels_last,
      {.split_backward = splits || thorough, .fixed_share = sizes_differ || thorough});
  std::vector<Scenario> scenarios;
  scenarios.reserve(variants.size());
  for (const Variant& variant : variants) {
    scenarios.push_back(scenario_of(variant, rows_in(subject.sample), surveyor.seats_of(variant)));
    scenarios.back().microbatches = static_cast<int>(split_as(variant, subject.sample).size());
  }
  return {surveyor.profile(), std::move(scenarios), surveyor.peer_copies()};
}

}  // namespace millrace
