#include "runtime/engine/pipeline_spec.h"

#include <millrace/error.h>

#include <numeric>

#include "runtime/schedule/cut.h"

namespace millrace {

PipelineSpec::PipelineSpec(std::vector<Layer> all_layers, const Plan& given_plan,
                           Options given_options, const Backend& backend)
    : layers(std::move(all_layers)),
      options(as_planned(std::move(given_options), given_plan)),
      plan(given_plan) {
  if (plan.balance.empty()) {
    throw InvalidArgument("the plan has no balance; get one from millrace::balance()");
  }
  const int count = static_cast<int>(layers.size());
  require_same_model(plan, names_of(layers), parameter_counts(layers));
  placement = resolve(options, plan, count, backend);
  plan.balance = complete_balance(plan.balance, count);
  if (!options.balance.empty() && complete_balance(options.balance, count) != plan.balance) {
    throw InvalidArgument("the balance differs from the plan's; make them agree, or give only one");
  }
  plan.devices = placement.device_names();
  plan.replicas = placement.replicas;
  plan.layers = names_of(layers);
  plan.parameters = parameter_counts(layers);

  require_whole(find_no_cut_ranges(layers, placement.trained_by), plan.balance);
  tied_weights = find_tied_weights(layers, plan.balance);
  topology = topology_of(options, placement);
  // Otherwise all borrowed weights are frozen, and their replicas need no news.
  if (placement.trained_by != nullptr && placement.trained_by->accumulates) {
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
          const Holder self{replica, chunk};
          if (holders_.try_emplace(tensor, self).first->second != self) {
            shared_.insert(tensor);
          }
        });
      }
    }
  }
  shares_modules = share_a_module(chunks);
}

std::optional<Holder> PipelineSpec::holder_of(const at::Tensor& tensor) const {
  const auto found = holders_.find(tensor.unsafeGetTensorImpl());
  return found == holders_.end() ? std::nullopt : std::optional(found->second);
}

std::vector<std::pair<int, int>> PipelineSpec::message_ways() const {
  std::vector<std::pair<int, int>> ways;
  for (int replica = 0; replica < placement.replicas; ++replica) {
    const auto add = [&](int from, int to) {
      ways.emplace_back(placement.worker_of(replica, from), placement.worker_of(replica, to));
    };
    for (int chunk = 1; chunk < placement.chunks(); ++chunk) {
      add(chunk - 1, chunk);
      if (placement.trained_by != nullptr) {
        add(chunk, chunk - 1);
      }
    }
    for (const auto [owner, borrower] : topology.ties) {
      if (placement.schedule->exact) {
        add(owner, borrower);
        add(borrower, owner);
      }
    }
  }
  return ways;
}

int PipelineSpec::first_layer_of(int chunk) const {
  return std::accumulate(plan.balance.begin(), plan.balance.begin() + chunk, 0);
}

std::span<const Layer> PipelineSpec::layers_of(int chunk) const {
  return std::span(layers).subspan(first_layer_of(chunk), plan.balance[chunk]);
}

}  // namespace millrace
