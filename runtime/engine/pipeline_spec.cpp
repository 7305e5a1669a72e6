#include "runtime/engine/pipeline_spec.h"

#include <millrace/error.h>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <numeric>

#include "runtime/comm/agreement.h"
#include "runtime/schedule/plans.h"

namespace millrace {
namespace {

Json terms_of(const PipelineSpec& spec) {
  Json terms = PlainOptions::of(spec.options).fields;
  const Plan& plan = spec.plan;
  terms["the plan's balance"] = plan.balance;
  terms["the plan's chunks"] = plan.chunks;
  terms["the plan's replicas"] = plan.replicas;
  terms["the plan's channels_last"] = plan.channels_last;
  terms["the first stage's device"] = plan.devices.front();
  terms["the number of layers"] = plan.layers.size();
  auto& tensors = terms.get_ref<Json::object_t&>();
  // A buffer may change its shape.
  for (const Layer& layer : spec.layers) {
    for (const auto& [name, tensor] : layer.parameters) {
      tensors.push_back({fmt::format("'{}'", name),
                         fmt::format("{} [{}]{}", c10::toString(tensor.scalar_type()),
                                     fmt::join(tensor.sizes(), ", "),
                                     spec.is_deferred(tensor) ? " with a source" : "")});
    }
    for (const auto& [name, tensor] : layer.buffers) {
      tensors.push_back({fmt::format("'{}'", name), c10::toString(tensor.scalar_type())});
    }
  }
  terms["the number of ties between stages"] = spec.tied_weights.size();
  return terms;
}

/// Refuses a plan that is for another model first, since that explains any other mismatch.
ResolvedOptions resolve_for(std::span<const Layer> layers, const Plan& plan, const Options& options,
                            const Cluster& cluster) {
  if (plan.balance.empty()) {
    throw InvalidArgument("the plan has no balance; get one from millrace::balance()");
  }
  require_same_model(plan, names_of(layers), parameter_counts(layers));
  return resolve(options, plan, static_cast<int>(layers.size()), cluster);
}

}  // namespace

PipelineSpec PipelineSpec::agreed(std::vector<Layer> layers, const Plan& plan,
                                  const Options& options, const Cluster& cluster,
                                  ControlChannel* channel) {
  if (channel == nullptr) {
    return {std::move(layers), plan, options, cluster};
  }
  std::optional<PipelineSpec> spec;
  require_agreement(
      *channel, [&] { return terms_of(spec.emplace(std::move(layers), plan, options, cluster)); });
  return std::move(*spec);
}

PipelineSpec::PipelineSpec(std::vector<Layer> all_layers, const Plan& given_plan,
                           const Options& given_options, const Cluster& cluster)
    : ResolvedOptions(resolve_for(all_layers, given_plan, given_options, cluster)),
      layers(std::move(all_layers)),
      plan(given_plan),
      deferred(deferred_in(layers)) {
  for (const Deferred& each : deferred) {
    deferred_set_.insert(each.tensor.unsafeGetTensorImpl());
  }
  const int count = static_cast<int>(layers.size());
  plan.balance = complete_balance(plan.balance, count);
  if (!options.balance.empty() && complete_balance(options.balance, count) != plan.balance) {
    throw InvalidArgument("the balance differs from the plan's; make them agree, or give only one");
  }
  plan.devices = placement.device_names();
  plan.replicas = placement.replicas;
  plan.v_shaped = topology.v_shaped;
  plan.layers = names_of(layers);
  plan.parameters = parameter_counts(layers);

  require_whole(find_no_cut_ranges(layers, trained_by), plan.balance);
  tied_weights = find_tied_weights(layers, plan.balance);
  // Otherwise all borrowed weights are frozen, and their replicas need no news.
  if (trained_by != nullptr && trained_by->accumulates) {
    for (const auto& [tie, weights] : tied_weights) {
      topology.ties.push_back(tie);
    }
  }

  std::vector<std::span<const Layer>> chunks;
  for (int replica = 0; replica < placement.replicas; ++replica) {
    for (int chunk = 0; chunk < placement.chunks(); ++chunk) {
      if (placement.is_here(placement.worker_of(replica, chunk))) {
        for_each_tensor(chunks.emplace_back(layers_of(chunk)), [&](const NamedTensor& named) {
          const c10::TensorImpl* const tensor = named.tensor.unsafeGetTensorImpl();
          const ChunkId self{replica, chunk};
          if (holders_.try_emplace(tensor, self).first->second != self) {
            shared_.insert(tensor);
          }
        });
      }
    }
  }
  shares_modules = share_a_mode(chunks);
}

std::optional<ChunkId> PipelineSpec::holder_of(const at::Tensor& tensor) const {
  const auto found = holders_.find(tensor.unsafeGetTensorImpl());
  return found == holders_.end() ? std::nullopt : std::optional(found->second);
}

std::vector<std::pair<int, int>> PipelineSpec::connected_workers() const {
  std::vector<std::pair<int, int>> pairs;
  for (int replica = 0; replica < placement.replicas; ++replica) {
    const auto add = [&](int from, int to) {
      pairs.emplace_back(placement.worker_of(replica, from), placement.worker_of(replica, to));
    };
    for (int chunk = 1; chunk < placement.chunks(); ++chunk) {
      add(chunk - 1, chunk);
      if (trained_by != nullptr) {
        add(chunk, chunk - 1);
      }
    }
    for (const auto [owner, borrower] : topology.ties) {
      if (schedule->exact) {
        add(owner, borrower);
        add(borrower, owner);
      }
    }
  }
  return pairs;
}

std::span<const Layer> PipelineSpec::layers_of(int chunk) const {
  const int first = std::accumulate(plan.balance.begin(), plan.balance.begin() + chunk, 0);
  return std::span(layers).subspan(first, plan.balance[chunk]);
}

ChunkSpec PipelineSpec::chunk_spec(const ChunkId& id, at::Device memory) const {
  TensorSet held_by_another = shared_;
  std::erase_if(held_by_another, [&](const auto* tensor) { return holders_.at(tensor) == id; });
  return {.options = options,
          .model = layers,
          .first_layer = static_cast<int>(layers_of(id.chunk).data() - layers.data()),
          .layer_count = plan.balance[id.chunk],
          .memory = memory,
          .channels_last = plan.channels_last,
          .index = id.chunk,
          .schedule = schedule,
          .topology = topology,
          .tied_weights = tied_weights,
          .shared = shared_,
          .held_by_another = std::move(held_by_another)};
}

}  // namespace millrace
