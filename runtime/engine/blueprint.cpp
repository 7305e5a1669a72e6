#include "runtime/engine/blueprint.h"

#include <millrace/error.h>

#include <numeric>

#include "runtime/plan/cut.h"

namespace millrace {

Blueprint::Blueprint(std::vector<Layer> all_layers, const Plan& given_plan, Options given_options,
                     const Backend& backend)
    : layers(std::move(all_layers)),
      options(as_planned(std::move(given_options), given_plan)),
      plan(given_plan) {
  if (plan.balance.empty()) {
    throw InvalidArgument("the plan has no balance; get one from millrace::balance()");
  }
  const int count = static_cast<int>(layers.size());
  require_same_model(plan, names_of(layers), parameter_counts(layers));
  setup = resolve(options, plan, count, backend);
  plan.balance = complete_balance(plan.balance, count);
  if (!options.balance.empty() && complete_balance(options.balance, count) != plan.balance) {
    throw InvalidArgument("the balance differs from the plan's; make them agree, or give only one");
  }
  plan.devices = setup.device_names();
  plan.replicas = setup.replicas;
  plan.layers = names_of(layers);
  plan.parameters = parameter_counts(layers);

  require_whole(find_bonds(layers, setup.trained_by), plan.balance);
  loans = find_loans(layers, plan.balance);
  topology = topology_of(options, setup);
  // Otherwise all borrowed weights are frozen, and their replicas need no news.
  if (setup.trained_by != nullptr && setup.trained_by->accumulates) {
    for (const auto& [tie, weights] : loans) {
      topology.ties.push_back(tie);
    }
  }

  std::vector<std::span<const Layer>> chunks;
  for (int replica = 0; replica < setup.replicas; ++replica) {
    for (int chunk = 0; chunk < setup.chunks(); ++chunk) {
      if (setup.is_here(setup.worker_of(replica, chunk))) {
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

std::optional<Holder> Blueprint::holder_of(const at::Tensor& tensor) const {
  const auto found = holders_.find(tensor.unsafeGetTensorImpl());
  return found == holders_.end() ? std::nullopt : std::optional(found->second);
}

std::vector<std::pair<int, int>> Blueprint::message_ways() const {
  std::vector<std::pair<int, int>> ways;
  for (int replica = 0; replica < setup.replicas; ++replica) {
    const auto add = [&](int from, int to) {
      ways.emplace_back(setup.worker_of(replica, from), setup.worker_of(replica, to));
    };
    for (int chunk = 1; chunk < setup.chunks(); ++chunk) {
      add(chunk - 1, chunk);
      if (setup.trained_by != nullptr) {
        add(chunk, chunk - 1);
      }
    }
    for (const auto [owner, borrower] : topology.ties) {
      if (setup.schedule->exact) {
        add(owner, borrower);
        add(borrower, owner);
      }
    }
  }
  return ways;
}

int Blueprint::first_layer_of(int chunk) const {
  return std::accumulate(plan.balance.begin(), plan.balance.begin() + chunk, 0);
}

std::span<const Layer> Blueprint::layers_of(int chunk) const {
  return std::span(layers).subspan(first_layer_of(chunk), plan.balance[chunk]);
}

}  // namespace millrace
