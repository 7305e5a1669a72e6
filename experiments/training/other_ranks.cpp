#include "experiments/training/other_ranks.h"

#include <millrace/balance.h>

#include "experiments/training/pipeline_options.h"
#include "runtime/comm/agreement.h"

namespace millrace::experiments {
namespace {

/// Rank 0 is about to make a pipeline with this plan, or without one to plan.
struct Join {
  NetworkSpec network{};
  PlainOptions options{};
  double lr = 0;
  std::optional<Plan> plan{};

  friend auto fields_of(Join& self) {
    auto& [name, shape, dtype, loss, frozen] = self.network;
    auto& [kind, label_smoothing, has_ignored_labels] = loss;
    return std::tie(name, shape.channels, shape.height, shape.width, shape.classes, shape.depth,
                    shape.pool_every, dtype, kind, label_smoothing, has_ignored_labels, frozen,
                    self.options, self.lr, self.plan);
  }
};

void announce(const Config& config, const Network& model, const Options& options,
              const std::optional<Plan>& plan) {
  if (config.ranks != nullptr) {
    config.ranks->broadcast(
        Join{model.spec, PlainOptions::of(options), learning_rate(options.optimizer), plan});
  }
}

/// Its weights do not matter: each pipeline gets those of rank 0.
Network network_for(NetworkSpec spec, const Config& config) {
  if (!is_built_in(spec.name)) {
    spec.name = config.model;  // A file is code, which only this process's user may name.
  }
  return make_network(spec, config.seed);
}

void join(const Join& command, const Network& model, Config config) {
  config.lr = command.lr;
  Options options = pipeline_options(config, 0);
  options.loss = model.loss();
  options.metric = model.metric();
  options = command.options.applied_to(options);
  try {
    if (command.plan) {
      Pipeline(model.model(), *command.plan, options).follow();
    } else {
      balance(model.model(), {}, options);
    }
  } catch (const RankLost&) {
    throw;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): rank 0 has it too, and may go on.
  }
}

}  // namespace

void announce_planning(const Config& config, const Network& model, const Options& options) {
  announce(config, model, options, std::nullopt);
}

Plan balance_on_all_ranks(const Config& config, const Network& model, const Batch& sample,
                          const Options& options) {
  announce_planning(config, model, options);
  return balance(model.model(), sample, options);
}

Pipeline pipeline_on_all_ranks(const Config& config, const Network& model, const Plan& plan,
                               const Options& options) {
  announce(config, model, options, plan);
  return {model.model(), plan, options};
}

Exit serve_rank_0(const Config& config) {
  configure_libtorch(config);
  std::optional<Network> model;
  while (true) {
    const std::variant<Join, Exit> message = config.ranks->receive_any<Join, Exit>(0);
    if (const Exit* exit = std::get_if<Exit>(&message)) {
      return *exit;
    }
    const Join& command = std::get<Join>(message);
    if (!model) {
      model = network_for(command.network, config);
    }
    join(command, *model, config);
  }
}

}  // namespace millrace::experiments
