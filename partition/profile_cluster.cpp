#include "partition/profile_cluster.h"

#include <millrace/error.h>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <optional>

#include "partition/measure/layout.h"
#include "partition/measure/links.h"
#include "partition/measure/profiler.h"
#include "runtime/device/cpu.h"
#include "runtime/engine/microbatch.h"
#include "runtime/model/run.h"
#include "runtime/util/errors.h"

namespace millrace {
namespace {

void with_dry_run(const PlannerContext& context, const ResolvedOptions& choice, at::Device device,
                  const Batch& sample, bool channels_last,
                  c10::function_ref<void(const DryRun&)> work) {
  const auto input = [&] {
    return fmt::format("an input of shape [{}]",
                       fmt::join(sample.input.tensors().front().sizes(), ", "));
  };
  try {
    run_as_a_stage(context.backend, device, choice.placement.threads_on(device),
                   [&](Stream& stream) {
                     work({context.layers, sample, choice.options, stream,
                           context.backend.memory_of(device), channels_last});
                   });
  } catch (const LayerFailure& failure) {
    refuse_model(fmt::format("the model fails on {}, in layer '{}'", input(), failure.layer),
                 std::current_exception());
  } catch (const Interrupted&) {
    throw;
  } catch (const Error&) {
    refuse_model("the model fails on " + input(), std::current_exception());
  }
}

/// The dry runs and timed runs read the sample and the weights on other streams than the one that
/// made them.
void wait_for_callers_work(const PlannerContext& context) {
  Tensors tensors = context.sample.input.tensors();
  std::ranges::copy(context.sample.target.tensors(), std::back_inserter(tensors));
  for (const Layer& layer : context.layers) {
    std::ranges::transform(layer.parameters, std::back_inserter(tensors), &NamedTensor::tensor);
    std::ranges::transform(layer.buffers, std::back_inserter(tensors), &NamedTensor::tensor);
  }
  for (const at::Tensor& tensor : tensors) {
    context.backend.current_stream(context.backend.device_of(tensor))->synchronize();
  }
}

int rows_in(const Batch& batch) { return static_cast<int>(batch.input.tensors().front().size(0)); }

std::vector<Batch> split_as(const ResolvedOptions& choice, const Batch& batch) {
  return split_batch(batch, choice.microbatches_for(size_to_split(batch)));
}

/// The workers that have the same GPU or cores as this one, with it.
std::vector<int> sharers_of(int worker, const Placement& placement, const World* world) {
  const auto is_beside = [&](int other) {
    const RankInfo& own = world->rank_infos()[placement.ranks[worker]];
    const RankInfo& theirs = world->rank_infos()[placement.ranks[other]];
    return placement.devices[worker].is_cpu() ? own.shares_cores_with(theirs)
                                              : own.host == theirs.host;
  };
  std::vector<int> sharers;
  for (int other = 0; other < placement.workers(); ++other) {
    if (placement.devices[other] == placement.devices[worker] &&
        (world == nullptr || is_beside(other))) {
      sharers.push_back(other);
    }
  }
  return sharers;
}

/// Measures each kind of device and each link when it is first asked for.
class ClusterProfiler {
 public:
  ClusterProfiler(const PlannerContext& context, const ResolvedOptions& any, bool channels_last,
                  Extras extras)
      : context_(context),
        microbatch_(split_as(any, context.sample).front()),
        extras_(extras),
        profile_(outline_profile(context.layers, any.options)) {
    profile_.batch_size = rows_in(context.sample);
    profile_.rows = rows_in(microbatch_);
    profile_.channels_last = channels_last;
    profile_.input_bytes = Payload{pack(microbatch_.input).tensors}.bytes();
  }

  std::vector<StageDevice> devices_of(const ResolvedOptions& choice) {
    const Placement& placement = choice.placement;
    const World* const world = context_.cluster().world;
    const int stages = placement.stages();
    std::vector<StageDevice> devices;
    for (int stage = 0; stage < stages; ++stage) {
      // The other processes are taken to have devices like this one's.
      const at::Device device = placement.devices[placement.is_here(stage) ? stage : 0];
      // Without chunks, nothing goes from the last stage to the first.
      const bool is_dead_end = stage + 1 == stages && placement.chunks_per_stage == 1 && stage > 0;
      const std::vector<int> sharers = sharers_of(stage, placement, world);
      const int cores = world == nullptr ? usable_cpu_threads()
                                         : world->rank_infos()[placement.ranks[stage]].cpu_threads;
      const double lanes = device.is_cpu() ? std::max(cores / placement.threads_on(device), 1) : 1;
      const auto in_first_replica = std::ranges::lower_bound(sharers, stages) - sharers.begin();
      const auto in_all = static_cast<double>(sharers.size());
      const int last_replica = placement.worker_of(placement.replicas - 1, stage);
      devices.push_back(
          {.kind = kind_of(device, choice),
           .device = sharers.front(),
           .lanes = lanes * static_cast<double>(in_first_replica) / in_all,
           .memory_limit = static_cast<double>(info_of(device).memory) / in_all,
           .link = link_between(stage, is_dead_end ? stage - 1 : (stage + 1) % stages, choice),
           .replica_link =
               placement.replicas > 1 ? link_between(stage, last_replica, choice) : LinkProfile(),
           .reduces_in_a_ring = placement.ranks[stage] != placement.ranks[last_replica] ||
                                placement.all_reduces_in_one_process(stage, choice.options.link)});
    }
    return devices;
  }

  [[nodiscard]] const Profile& profile() const { return profile_; }
  [[nodiscard]] bool peer_copies() const { return link_between_gpus_ == Link::copy; }

 private:
  const DeviceInfo& info_of(at::Device device) {
    const auto [known, is_new] = infos_.try_emplace(device.index());
    if (is_new) {
      known->second = context_.backend.inspect(device);
    }
    return known->second;
  }

  int kind_of(at::Device device, const ResolvedOptions& choice) {
    const DeviceInfo& info = info_of(device);
    const int threads = choice.placement.threads_on(device);
    const auto known = std::ranges::find_if(profile_.devices, [&](const DeviceProfile& kind) {
      return kind.name == info.name && kind.threads == threads;
    });
    const auto index = static_cast<int>(known - profile_.devices.begin());
    if (known == profile_.devices.end()) {
      with_dry_run(context_, choice, device, microbatch_, profile_.channels_last,
                   [&](const DryRun& dry_run) {
                     profile_.devices.push_back(profile_device(dry_run, profile_.layers, extras_));
                   });
      DeviceProfile& kind = profile_.devices.back();
      kind.name = info.name;
      kind.device = device.str();
      kind.threads = threads;
      kind.memory_bytes = info.memory;
    }
    return index;
  }

  LinkProfile link_between(int worker, int other, const ResolvedOptions& choice) {
    const Placement& placement = choice.placement;
    if (placement.processes() == 1) {
      return link_between(placement.devices[worker], placement.devices[other], choice.options.link);
    }
    if (placement.ranks[worker] == placement.ranks[other]) {
      return link_between(placement.devices.front(), placement.devices.front(), Link::automatic);
    }
    const auto [known, is_new] = links_to_ranks_.try_emplace(placement.ranks.back());
    if (is_new) {
      known->second = profile_.links.emplace_back(measure_link_between_ranks(context_, placement));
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
      return profile_.links.emplace_back(measure_link(context_.backend, from, to, link));
    }
    return profile_.links.emplace_back(
        link_between_gpus_ ? measure_link(context_.backend, from, to, *link_between_gpus_)
                           : choose_link(from, to));
  }

  /// The first pair of GPUs decides for all, by the time for an average cut.
  LinkProfile choose_link(at::Device from, at::Device to) {
    double bytes = 0;
    for (const LayerSizes& layer : profile_.layers) {
      bytes += static_cast<double>(layer.cut_bytes) / profile_.layer_count();
    }
    const LinkProfile nccl = measure_link(context_.backend, from, to, Link::nccl);
    const LinkProfile copy = measure_link(context_.backend, from, to, Link::copy);
    link_between_gpus_ =
        copy.seconds_for(bytes) < nccl.seconds_for(bytes) ? Link::copy : Link::nccl;
    return peer_copies() ? copy : nccl;
  }

  const PlannerContext& context_;
  Batch microbatch_;
  Extras extras_;
  Profile profile_;
  /// By GPU number, with -1 for the CPU.
  std::map<int, DeviceInfo> infos_;
  std::map<int, LinkProfile> links_to_ranks_;
  std::optional<Link> link_between_gpus_;
};

}  // namespace

void refuse_model(const std::string& what, const std::exception_ptr& failure) {
  const std::string message = what + ": " + message_of(failure);
  try {
    std::rethrow_exception(failure);
  } catch (...) {
    if (is_out_of_memory(failure)) {
      std::throw_with_nested(DoesNotFit(message));
    }
    std::throw_with_nested(InvalidArgument(message));
  }
}

bool try_model(const PlannerContext& context, const ResolvedOptions& choice) {
  // The last micro-batch is the smallest, and so the one that batch norm may refuse.
  const std::vector<Batch> microbatches = split_as(choice, context.sample);
  const Batch& smallest = microbatches.back();
  if (const auto& check = context.layers.front().check_input) {
    check(smallest.input, static_cast<bool>(choice.options.loss));
  }
  wait_for_callers_work(context);
  const Layout layout = choice.options.layout;
  bool channels_last = layout == Layout::channels_last;
  with_dry_run(context, choice, choice.placement.devices.front(), smallest, channels_last,
               [&](const DryRun& dry_run) {
                 if (layout == Layout::automatic && suits_channels_last(dry_run)) {
                   channels_last = true;
                 } else {
                   dry_run.run();
                 }
                 const Loss& loss = choice.options.loss;
                 if (microbatches.size() > 1 && loss && !loss.weight()) {
                   const DryRun other{dry_run.layers, microbatches.front(), dry_run.options,
                                      dry_run.stream, dry_run.memory};
                   require_mean_over_rows(loss, other.scored(), dry_run.scored());
                 }
               });
  return channels_last;
}

ClusterProfile profile_cluster(const PlannerContext& context,
                               const std::vector<ResolvedOptions>& choices, bool channels_last,
                               bool thorough) {
  const bool splits = std::ranges::any_of(
      choices, [](const ResolvedOptions& choice) { return choice.schedule->splits_backward; });
  const BatchSize size = size_to_split(context.sample);
  const bool sizes_differ = std::ranges::any_of(choices, [&](const ResolvedOptions& choice) {
    return choice.microbatches_for(size) != choices.front().microbatches_for(size);
  });
  ClusterProfiler profiler(
      context, choices.front(), channels_last,
      {.split_backward = splits || thorough, .fixed_share = sizes_differ || thorough});
  std::vector<Candidate> candidates;
  candidates.reserve(choices.size());
  for (const ResolvedOptions& choice : choices) {
    candidates.push_back(
        candidate_of(choice, rows_in(context.sample), profiler.devices_of(choice)));
    candidates.back().microbatches = static_cast<int>(split_as(choice, context.sample).size());
  }
  return {profiler.profile(), std::move(candidates), profiler.peer_copies()};
}

}  // namespace millrace
